// Package api_test holds millrace to the names that it has published, which are
// listed in testdata/*.txt. To record new ones:
//
//	go test ./test/api -update
package api_test

import (
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/millrace-io/millrace/internal/testutil"
)

var update = flag.Bool("update", false, "add new lines to the records; none is ever removed")

func TestNothingPublishedHasChanged(t *testing.T) {
	for name, list := range map[string]func(*testing.T) []string{
		"go": goAPI, "flags": commandFlags, "config": configKeys, "metrics": metricNames, "http": httpRoutes, "json": jsonKeys,
	} {
		t.Run(name, func(t *testing.T) {
			path, current := filepath.Join("testdata", name+".txt"), sorted(list(t))
			recorded := strings.FieldsFunc(string(testutil.Must(os.ReadFile(path))), func(r rune) bool { return r == '\n' })
			for _, line := range without(recorded, current) {
				t.Errorf("gone or changed, which breaks users: %s", line)
			}
			switch added := without(current, recorded); {
			case len(added) == 0:
			case !*update:
				t.Errorf("these are new; if they are meant to stay, run go test ./test/api -update\n%s", strings.Join(added, "\n"))
			default:
				if err := os.WriteFile(path, []byte(strings.Join(sorted(append(recorded, added...)), "\n")+"\n"), 0o644); err != nil {
					t.Fatal(err)
				}
			}
		})
	}
}

func sorted(lines []string) []string { return slices.Compact(slices.Sorted(slices.Values(lines))) }

func without(lines, others []string) []string {
	return slices.DeleteFunc(slices.Clone(lines), func(line string) bool { return slices.Contains(others, line) })
}

// run returns the standard output of a command that must succeed.
func run(t *testing.T, name string, args ...string) string {
	t.Helper()
	cmd, log := exec.Command(name, args...), new(strings.Builder)
	cmd.Dir, cmd.Stderr = testutil.Root(), log
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%v: %v\n%s", cmd.Args, err, log)
	}
	return string(out)
}

func millrace(t *testing.T, args ...string) string {
	t.Helper()
	return run(t, testutil.Millrace(t), args...)
}
