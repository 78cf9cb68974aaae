package config

import (
	"bytes"
	"errors"
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/pelletier/go-toml/v2"
	"github.com/pelletier/go-toml/v2/unstable"
)

// A value is a TOML value that remembers where it was written, which the
// library's decoder forgets.
type value struct {
	key    string // in full, as in "xdp.mode"
	offset int
	kind   unstable.Kind
	text   string
	items  []value // an array's elements, or a table's entries
}

// A file that reaches either limit has a key or a value that is refused.
const (
	maxDistinctKeys = 200
	maxDepth        = 4 // of arrays and inline tables; flow = [{outputs = ["json"]}] has 3
)

// parse returns the file's entries, if it is valid TOML.
func (f *file) parse() []value {
	entries := readEntries(f.data)
	// The library's validation takes time by the square of the number of keys. With
	// this many, the file is refused anyway, for those that are unknown.
	distinct := map[string]bool{}
	collectKeys(distinct, entries)
	if len(distinct) > maxDistinctKeys {
		return entries
	}
	if err := toml.Unmarshal(f.data, new(map[string]any)); err != nil {
		f.errs = append(f.errs, f.syntaxError(err))
		return nil
	}
	return entries
}

func collectKeys(keys map[string]bool, values []value) {
	for _, v := range values {
		if len(keys) > maxDistinctKeys {
			return
		}
		keys[v.key] = true
		collectKeys(keys, v.items)
	}
}

// readEntries reads up to the first syntax error. A table's entries are listed under
// dotted keys, after the table itself; those of an array's tables are their items.
func readEntries(data []byte) (entries []value) {
	var p unstable.Parser
	p.Reset(data)
	for prefix, into := "", &entries; p.NextExpression(); {
		switch n := p.Expression(); n.Kind {
		case unstable.KeyValue:
			*into = appendEntry(*into, prefix, n, 0)
		case unstable.Table:
			table := keyed("", n)
			entries = append(entries, table)
			prefix, into = table.key+".", &entries
		case unstable.ArrayTable:
			array := keyed("", n)
			array.kind, array.items = unstable.Array, []value{{key: array.key, offset: array.offset, kind: unstable.Table}}
			entries = append(entries, array)
			prefix, into = array.key+".", &array.items[0].items
		}
	}
	return entries
}

// keyed returns a table named by n's key.
func keyed(prefix string, n *unstable.Node) value {
	v := value{kind: unstable.Table}
	var parts []string
	for it := n.Key(); it.Next(); {
		parts = append(parts, string(it.Node().Data))
		v.offset = int(it.Node().Raw.Offset)
	}
	v.key = prefix + strings.Join(parts, ".")
	return v
}

func appendEntry(entries []value, prefix string, n *unstable.Node, depth int) []value {
	v := keyed(prefix, n).holding(n.Value(), depth)
	entries = append(entries, v)
	if v.kind == unstable.Table {
		entries = append(entries, v.items...)
	}
	return entries
}

// holding returns v with the contents of n.
func (v value) holding(n *unstable.Node, depth int) value {
	v.kind, v.text, v.items = n.Kind, string(n.Data), nil
	v.offset = max(v.offset, int(n.Raw.Offset))
	if depth == maxDepth {
		return v
	}
	switch n.Kind {
	case unstable.InlineTable:
		v.kind = unstable.Table
		for it := n.Children(); it.Next(); {
			v.items = appendEntry(v.items, v.key+".", it.Node(), depth+1)
		}
	case unstable.Array:
		for it := n.Children(); it.Next(); {
			v.items = append(v.items, v.holding(it.Node(), depth+1))
		}
	}
	return v
}

func (f *file) syntaxError(err error) error {
	var decodeErr *toml.DecodeError
	if !errors.As(err, &decodeErr) {
		return fmt.Errorf("%s: %w", f.name, err)
	}
	number, _ := decodeErr.Position()
	lines := bytes.Split(f.data, []byte("\n"))
	line := strings.TrimSpace(string(lines[min(max(number, 1), len(lines))-1]))
	message := strings.TrimPrefix(err.Error(), "toml: ")
	key, text, isEntry := strings.Cut(line, "=")
	key, text = strings.TrimSpace(key), strings.TrimSpace(text)
	isEntry = isEntry && key != "" && !strings.ContainsAny(key, `#"[{`)
	switch {
	case !utf8.ValidString(line):
		message = "this line is not UTF-8; save the file as UTF-8"
	case strings.ContainsAny(line, "“”‘’"):
		message = `the quotes are curly; use straight quotes (")`
	case strings.Contains(line, "\u00a0"):
		message = "this line has a no-break space; use a plain one"
	case strings.HasPrefix(line, "```"):
		message = "this is a Markdown code fence; remove it, and the one at the end"
	case isEntry && text != "" && !strings.ContainsAny(text, `"'[{`) && !strings.Contains(message, "already"):
		message += "; text, sizes and times need quotes, and true and false are in lower case"
	}
	if isEntry {
		message = printable(key) + ": " + message
	}
	return fmt.Errorf("%s:%d: %s", f.name, number, message)
}
