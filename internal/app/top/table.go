package top

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
)

// A table has a name in its first column, and figures in the others.
type table struct {
	heads []string
	rows  []row
}

// unknown is a figure that is shown as a dash.
const unknown = -1

type row struct {
	name    string
	figures []float64
	weight  float64 // the heaviest rows are shown when not all fit
}

// newTable has a row for each key of the first column. Names that are numbers
// sort by value.
func newTable(heads string, weights map[string]float64, columns ...map[string]float64) table {
	t := table{heads: strings.Fields(heads)}
	for _, name := range slices.SortedFunc(maps.Keys(columns[0]), func(a, b string) int {
		x, _ := strconv.Atoi(a)
		y, _ := strconv.Atoi(b)
		return cmp.Or(x-y, strings.Compare(a, b))
	}) {
		r := row{name: name, weight: weights[name]}
		for _, c := range columns {
			r.figures = append(r.figures, c[name])
		}
		t.rows = append(t.rows, r)
	}
	return t
}

// with adds a column that only some rows have. If none has it, it takes no room.
func (t table) with(head string, column map[string]float64) table {
	if len(column) == 0 {
		return t
	}
	t.heads = append(t.heads, head)
	for i := range t.rows {
		figure, known := column[t.rows[i].name]
		if !known {
			figure = unknown
		}
		t.rows[i].figures = append(t.rows[i].figures, figure)
	}
	return t
}

// share divides the lines evenly among the tables, so that a long one hides no other.
func share(tables []table, room int) []int {
	shares := make([]int, len(tables))
	for dealt := true; dealt; {
		dealt = false
		for i, t := range tables {
			if shares[i] == 0 || room > 0 && shares[i] < len(t.rows) {
				shares[i]++
				room--
				dealt = true
			}
		}
	}
	return shares
}

func (t table) lines(width, room int) []string {
	const figureWidth = 9
	line := func(cells []string) string {
		text := fit(cells[0], max(width-1-figureWidth*(len(cells)-1), 6))
		for _, c := range cells[1:] {
			text += fmt.Sprintf("%*s", figureWidth, c)
		}
		return text
	}
	heads := slices.Clone(t.heads)
	if room < len(t.rows) {
		heads[0] += fmt.Sprintf(" (%d of %d)", room, len(t.rows))
		slices.SortStableFunc(t.rows, func(a, b row) int { return cmp.Compare(b.weight, a.weight) })
	}
	lines := []string{line(heads)}
	for _, r := range t.rows[:room] {
		cells := []string{r.name}
		for _, figure := range r.figures {
			cells = append(cells, orDash(figure, short(figure)))
		}
		lines = append(lines, line(cells))
	}
	return lines
}

func orDash(figure float64, text string) string {
	if figure == unknown {
		return "-"
	}
	return text
}
