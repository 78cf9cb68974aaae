package main

import (
	"fmt"
	"strings"
)

// chart draws the ratios of the main rows as SVG bars.
func chart(chosen []benchmark, results map[string]result) []byte {
	const left, top, rowHeight, unit = 160, 36, 24, 360 // unit is the width of a ratio of 1
	var bars strings.Builder
	y := top
	for _, b := range chosen {
		if r, ok := results[b.name]; ok && b.quick {
			width := min(r.Ratio, 1.3) * unit
			fmt.Fprintf(&bars, `<text x="%d" y="%d" text-anchor="end">%s</text>`+"\n", left-8, y+15, b.name)
			fmt.Fprintf(&bars, `<rect x="%d" y="%d" width="%.0f" height="20" fill="#2b6cb0"/>`+"\n", left, y, width)
			fmt.Fprintf(&bars, `<text x="%.0f" y="%d" text-anchor="end" fill="white">%.2f</text>`+"\n", left+width-6, y+15, r.Ratio)
			y += rowHeight
		}
	}
	return fmt.Appendf(nil, `<svg xmlns="http://www.w3.org/2000/svg" width="650" height="%[1]d" font-family="sans-serif" font-size="13">
<rect width="650" height="%[1]d" fill="white"/>
<text x="%[2]d" y="20">CPU cost a packet over the peer's, with no card. Shorter is better.</text>
%[3]s<path d="M%[4]d %[5]dV%[6]d" stroke="black" stroke-dasharray="4"/>
<text x="%[4]d" y="%[7]d" text-anchor="middle">peer</text>
</svg>
`, y+22, left, &bars, left+unit, top-6, y, y+14)
}
