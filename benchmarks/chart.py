"""Charts, as SVG."""

import math

COLOURS = ("#1f6fb2", "#7fb8e0", "#707070", "#c0c0c0")
LEFT, UNIT, BAR, GAP, TOP = 250, 130, 11, 10, 52


def ratios(rows, series, baseline):
    """On a logarithmic axis, so that a loss goes as far left as the same gain goes right.

    A ratio of None is a failure.
    """
    most = max(math.log2(ratio or 1) for each in rows.values() for ratio in each)
    height = TOP + len(rows) * (len(series) * BAR + GAP)
    parts = ['<rect width="100%" height="100%" fill="white"/>']
    for i, name in enumerate(series):
        parts.append(f'<rect x="{8 + 165 * i}" y="8" width="10" height="10" fill="{COLOURS[i]}"/>')
        parts.append(f'<text x="{22 + 165 * i}" y="17">{name}</text>')
    parts.append(f'<text x="{LEFT}" y="40" text-anchor="middle">1x: {baseline}</text>')
    for row, (name, each) in enumerate(rows.items()):
        top = TOP + row * (len(series) * BAR + GAP)
        parts.append(f'<text x="8" y="{top + 20}">{name}</text>')
        for i, ratio in enumerate(each):
            width, y = math.log2(ratio or 1) * UNIT, top + i * BAR
            box = f'x="{LEFT + min(width, 0):.0f}" y="{y}" width="{abs(width):.1f}"'
            parts.append(f'<rect {box} height="{BAR - 1}" fill="{COLOURS[i]}"/>')
            place = f'x="{LEFT + max(width, 0) + 4:.0f}" y="{y + 9}"'
            label = f"{ratio:.2f}x" if ratio else "fails"
            parts.append(f'<text {place} font-size="10">{label}</text>')
    parts.append(f'<path d="M{LEFT} {TOP - 6}V{height}" stroke="black"/>')
    return _document(LEFT + max(most * UNIT + 50, 400), height, parts)


def speed_against_error(rows, series):
    """A dot for each model and series, on logarithmic axes. Up and to the left is better."""
    colours = ("#1f6fb2", "#2a9d6f", "#d9822b", "#8e6bbf", "#707070")
    speeds, errors = zip(*(dot for dots in rows.values() for dot in dots), strict=True)
    low, high = math.floor(math.log2(min(*speeds, 1))), math.ceil(math.log2(max(*speeds, 2)))
    least = math.floor(math.log10(max(min(errors), 1e-3)))
    most = math.ceil(math.log10(max(*errors, 1)))

    def x_of(error):
        return 60 + 560 * (math.log10(max(error, 1e-3)) - least) / (most - least)

    def y_of(speed):
        return 400 - 380 * (math.log2(speed) - low) / (high - low)

    parts = ['<rect width="100%" height="100%" fill="white"/>']
    for speed in (2.0**power for power in range(low, high + 1)):
        y, stroke = y_of(speed), "black" if speed == 1 else "#ddd"
        parts.append(f'<path d="M60 {y:.0f}H620" stroke="{stroke}"/>')
        parts.append(f'<text x="54" y="{y + 4:.0f}" text-anchor="end">{speed:.2g}x</text>')
    for error in (10.0**power for power in range(least, most + 1)):
        parts.append(f'<path d="M{x_of(error):.0f} 20V400" stroke="#ddd"/>')
        parts.append(f'<text x="{x_of(error):.0f}" y="416" text-anchor="middle">{error:g}</text>')
    title = "Error. Upwards, the speed over float32 in TensorFlow"
    parts.append(f'<text x="340" y="436" text-anchor="middle">{title}</text>')
    for i, (name, colour) in enumerate(zip(series, colours, strict=True)):
        parts.append(f'<circle cx="644" cy="{26 + 20 * i}" r="6" fill="{colour}"/>')
        parts.append(f'<text x="656" y="{30 + 20 * i}">{name}</text>')
    for number, (name, dots) in enumerate(rows.items(), 1):
        parts.append(f'<text x="640" y="{130 + 18 * number}">{number}  {name}</text>')
        for (speed, error), colour in zip(dots, colours, strict=True):
            x, y, style = (
                x_of(error),
                y_of(speed),
                'fill="white" font-size="10" text-anchor="middle"',
            )
            parts.append(f'<circle cx="{x:.0f}" cy="{y:.0f}" r="7" fill="{colour}"/>')
            parts.append(f'<text x="{x:.0f}" y="{y + 3.5:.0f}" {style}>{number}</text>')
    return _document(820, 446, parts)


def _document(width, height, parts):
    size, font = f'width="{width:.0f}" height="{height}"', 'font-family="sans-serif" font-size="12"'
    return "\n".join(
        [f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>', *parts, "</svg>\n"]
    )
