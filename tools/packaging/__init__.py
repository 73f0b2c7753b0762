"""What builds the deb and the RPM. It runs on Python 3.6 and later."""
