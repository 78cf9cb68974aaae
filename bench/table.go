package main

import (
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
)

// updateTable puts results into a Markdown table whose rows start with a benchmark's
// name in backquotes, and end with four cells: ours, the peer's, the ratio and the target.
func updateTable(file string, results map[string]result) error {
	text, err := os.ReadFile(file)
	if err != nil {
		return err
	}
	const figures = 4
	missing := maps.Clone(results)
	lines := strings.Split(string(text), "\n")
	for i, line := range lines {
		cells := strings.Split(strings.Trim(line, "| "), " | ")
		name := strings.Trim(cells[0], "`")
		if r, ok := results[name]; ok && len(cells) > figures {
			lines[i] = "| " + strings.Join(append(cells[:len(cells)-figures], r.cells()...), " | ") + " |"
			delete(missing, name)
		}
	}
	if err := os.WriteFile(file, []byte(strings.Join(lines, "\n")), 0o644); err != nil {
		return err
	}
	if len(missing) > 0 {
		return fmt.Errorf("%s has no rows for %q: add them", file, slices.Sorted(maps.Keys(missing)))
	}
	return nil
}

func (r result) cells() []string {
	unit := strings.TrimSuffix(r.Unit, "/packet")
	figure := func(v float64) string {
		switch {
		case v >= 100:
			return fmt.Sprintf("%.0f %s", v, unit)
		case v >= 1:
			return fmt.Sprintf("%.1f %s", v, unit)
		}
		return fmt.Sprintf("%.2f %s", v, unit)
	}
	return []string{figure(r.Ours), figure(r.Peer), fmt.Sprintf("%.2f", r.Ratio), strings.Replace(r.verdict(), "MISSED", "**missed**", 1)}
}
