"""The report as one HTML page, which needs no script and no other file.

It is built as a tree, so the library escapes all text.
"""

from typing import Iterator, List, Sequence

from lxml import builder
from lxml import etree

from nova_priority.report import chart
from nova_priority.report import curves
from nova_priority.report import history
from nova_priority.report import summary
from nova_priority.report import words

E = builder.E

_TITLE = 'What lending idle CPUs gains'
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_BLUE, _GREEN, _GREY, _INK = '#3b6fb6', '#2a9d78', '#b4bcc8', '#1d2733'
_ORANGE = '#d9772b'
_OF_PROJECTS = (_GREEN, _BLUE, '#e3a82b', '#8b62b8', '#d1607a')
_STYLE = """
body { margin: 0 auto; padding: 32px 24px; max-width: 1100px; color: #1d2733;
  background: #f5f7fa; font: 15px/1.45 system-ui, sans-serif;
  -webkit-print-color-adjust: exact; print-color-adjust: exact }
h1 { margin: 0; font-size: 28px }
h2 { margin: 0; font-size: 16px }
p, ul { margin: 4px 0 0; color: #556274; overflow-wrap: anywhere }
section { margin-top: 16px; padding: 16px 20px; background: #fff;
  border: 1px solid #dde3ea; border-radius: 8px; overflow-x: auto }
strong { display: block; font-size: 36px; line-height: 1.3 }
.figures, .charts { display: grid; column-gap: 16px }
.figures { grid-template-columns: repeat(auto-fit, minmax(220px, 1fr)) }
.charts {
  grid-template-columns: repeat(auto-fit, minmax(min(420px, 100%), 1fr)) }
.figures section, .charts section { break-inside: avoid; font-size: 14px }
.key { display: inline-block; margin-right: 14px; font-size: 13px }
.key i { display: inline-block; width: 12px; margin-right: 5px;
  vertical-align: middle }
svg { display: block; width: 100%; margin-top: 10px; font-size: 12px;
  fill: #556274; text-anchor: middle }
svg path { stroke: #dde3ea }
polyline { fill: none; stroke-width: 1.5; stroke-linejoin: round }
table { width: 100%; margin-top: 8px; border-collapse: collapse;
  font-size: 14px; font-variant-numeric: tabular-nums }
th { color: #556274; font-weight: 600 }
th, td { padding: 6px 8px; text-align: right }
td { border-top: 1px solid #e8ecf1; white-space: nowrap }
.text { min-width: 15em; text-align: left; white-space: normal;
  overflow-wrap: anywhere }
.total tbody tr:last-child { font-weight: 700 }
"""


def render(report: summary.Summary, past: history.History) -> str:
    hosts = report.hosts
    scope = f'{len(hosts)} hosts' if hosts[1:] else hosts[0].host or ''
    subtitle = f'{words.name(scope)}, {words.period(report)}'
    body = E.body(
        E.h1(_TITLE),
        E.p(subtitle),
        E.div({'class': 'figures'}, *_figures(report)),
        E.div({'class': 'charts'}, *_charts(report, past)),
        _table('Hosts', words.hosts(report), has_total=len(hosts) > 1),
    )
    if report.projects:
        body.append(_table('Projects', words.projects(report)))
    notes = words.notes(report)
    if notes:
        body.append(
            E.section(E.h2('About these figures'), E.ul(*map(E.li, notes)))
        )
    head = E.head(
        E.meta(charset='utf-8'),
        E.meta({'http-equiv': 'Content-Security-Policy'}, content=_POLICY),
        E.meta(name='viewport', content='width=device-width'),
        E.title(f'{_TITLE}: {subtitle}'),
        E.style(_STYLE),
    )
    return etree.tostring(
        E.html(head, body, lang='en'),
        method='html',
        encoding='unicode',
        doctype='<!DOCTYPE html>',
    )


def _figures(report: summary.Summary) -> List[etree._Element]:
    total = report.total
    known = sum(each.sellable_vcpus is not None for each in report.hosts)
    sold = 'There is no forecast.'
    if known:
        ratio = (
            f'ratio {total.ratio:g}' if total.ratio else "each host's ratio"
        )
        some = f' on {known} of the hosts' * (known < len(report.hosts))
        sold = (
            f'From {words.number(total.lendable_cpus)} CPUs that should stay '
            f'idle{some}, at {ratio}.'
        )
    borrowers = sum(bool(each.project) for each in report.projects)
    lent = 'Used by low VMs on dedicated CPUs'
    if borrowers:
        lent += f', in {borrowers} project' + 's' * (borrowers > 1)
    waited = 'No high VM was seen to run.'
    if total.high_wait_percent is not None:
        waited = (
            f'They waited for {words.number(total.high_wait_hours)} hours, '
            f'and ran for {words.number(total.high_run_hours)}.'
        )
    return [
        E.section(E.h2(title), E.strong(figure), E.p(detail))
        for title, figure, detail in (
            ('More vCPUs to sell', words.number(total.sellable_vcpus), sold),
            (
                'CPU-hours lent',
                words.lent(total.lent_cpu_hours, total.lent_is_estimate),
                f'{lent}.' + ' An estimate.' * total.lent_is_estimate,
            ),
            ('Wait of high VMs', words.wait(total), waited),
            (
                'Covered by data',
                f'{total.coverage_percent:g} %',
                'The share of the period that was measured.',
            ),
        )
    ]


def _charts(
    report: summary.Summary, past: history.History
) -> Iterator[etree._Element]:
    estimated = ' (estimate)' * report.total.lent_is_estimate
    yield _chart(
        'Use of the dedicated CPUs',
        'In CPUs. The gap below the line was left unused.',
        past,
        chart.Layer('Pinned VMs', _BLUE, curves.pinned(past)),
        chart.Layer(
            f'Lent to low VMs{estimated}',
            _GREEN,
            curves.lent_beside_pinned(past),
        ),
        chart.Layer('Dedicated CPUs', _INK, curves.dedicated(past), True),
    )
    yield _chart(
        'Forecast',
        'In CPUs. Each forecast is for the next 24 hours.',
        past,
        chart.Layer('Forecast to stay idle', _GREEN, curves.lendable(past)),
        chart.Layer(
            'Left idle by pinned VMs', _INK, curves.left_idle(past), True
        ),
    )
    yield _chart(
        f'Lending by project{estimated}',
        'In CPUs.' if report.projects else 'No lending was seen.',
        past,
        *_project_layers(report, past),
    )
    yield _chart(
        'Wait of high VMs',
        'In percent of the time that they ran.',
        past,
        chart.Layer(
            'Wait for a CPU', _ORANGE, curves.wait_percent(past), True
        ),
    )


def _project_layers(
    report: summary.Summary, past: history.History
) -> Iterator[chart.Layer]:
    known = [each for each in report.projects if each.project]
    named = []
    for each, colour in zip(known, _OF_PROJECTS):
        named.append(each.project or '')
        values = curves.borrowed_by(past, named[-1])
        yield chart.Layer(words.project(each), colour, values)
    if len(report.projects) > len(named) or not named:
        label = 'Others' if named else 'All projects'
        yield chart.Layer(label, _GREY, curves.borrowed_by_others(past, named))


def _chart(
    title: str, unit: str, past: history.History, *layers: chart.Layer
) -> etree._Element:
    if not any(layer.has_data for layer in layers):
        return E.section(E.h2(title), E.p('There is no data for this period.'))
    drawing = chart.draw(title, past.period, layers)
    return E.section(E.h2(title), E.p(unit), drawing, E.p(*map(_key, layers)))


def _key(layer: chart.Layer) -> etree._Element:
    height = 2 if layer.is_line else 12
    swatch = E.i(style=f'height: {height}px; background: {layer.colour}')
    label = (
        layer.label if layer.has_data else f'{layer.label}: {words.UNKNOWN}'
    )
    return E.span({'class': 'key'}, swatch, label)


def _table(
    title: str, table: words.Table, has_total: bool = False
) -> etree._Element:
    def row(tag: str, texts: Sequence[str]) -> etree._Element:
        cells = [E(tag, text) for text in texts]
        for cell in cells[: table.text_columns]:
            cell.set('class', 'text')
        return E.tr(*cells)

    return E.section(
        E.h2(title),
        E.table(
            {'class': 'total'} if has_total else {},
            E.thead(row('th', table.headings)),
            E.tbody(*(row('td', each) for each in table.rows)),
        ),
    )
