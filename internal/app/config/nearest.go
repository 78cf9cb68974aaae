package config

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/agnivade/levenshtein"

	"github.com/millrace-io/millrace/internal/app/output"
)

const maxShown = 64

// nearest returns the valid name that takes the fewest edits to reach, and
// whether they are few enough to be a typing error.
func nearest(name string, valid []string) (best string, near bool) {
	name = strings.ToLower(name[:min(len(name), maxShown)])
	distance := func(to string) int {
		_, leaf, _ := strings.Cut(to, ".")
		if name == leaf { // written outside its table
			return 0
		}
		return levenshtein.ComputeDistance(name, to)
	}
	best = slices.MinFunc(valid, func(a, b string) int { return distance(a) - distance(b) })
	return best, distance(best) <= min(2, len(best)/2)
}

// The words of rules and outputs, for suggestions only.
var (
	ruleWords   = []string{"udp", "gre", "erspan", "gre/udp", "erspan/udp", "vxlan", "geneve", "vxlan/udp", "geneve/udp", "src", "vlan", "key", "if", "port", "tile"}
	outputWords = slices.Concat(output.Vocabulary())
)

// suggest adds to the error about a rule or an output, if its kind or one of
// its options is misspelt.
func suggest(err error, text string, words []string) error {
	for part := range strings.SplitSeq(text, ",") {
		word := strings.TrimSpace(part[:strings.IndexAny(part+":", ":=")])
		if best, near := nearest(word, words); near && best != word {
			return fmt.Errorf("%w; did you mean %q?", err, best)
		}
	}
	return err
}

// printable keeps a key from a file short, and harmless to a terminal.
func printable(key string) string {
	if len(key) > maxShown {
		key = key[:maxShown] + "..."
	}
	if quoted := strconv.Quote(key); key == "" || quoted[1:len(quoted)-1] != key {
		return quoted
	}
	return key
}
