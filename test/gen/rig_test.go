// Package gen tests the built command's generator against its own receiver.
package gen

import (
	"encoding/json"
	"os/exec"
	"strings"
	"testing"

	"github.com/millrace-io/millrace/internal/app/gen"
	"github.com/millrace-io/millrace/internal/app/gen/stamp"
	"github.com/millrace-io/millrace/internal/testutil"
)

type summary struct {
	Backend                string
	Sent, Delivered, Bytes uint64
	Seconds                float64
	Tiles                  []struct{ Sent uint64 }
	Echo                   *gen.Echo
	Search                 *gen.Search
	Outputs                map[string]struct{ Sequence stamp.Counts }
}

// A place is exec.Command, or the Command of a peer.
type place func(name string, args ...string) *exec.Cmd

func millrace(t *testing.T, in place, args string) *exec.Cmd {
	return in(testutil.Millrace(t), strings.Fields(args+" --summary -")...)
}

func decode(t *testing.T, text string) (s summary) {
	t.Helper()
	if err := json.Unmarshal([]byte(text), &s); err != nil {
		t.Fatalf("%v: %q", err, text)
	}
	return s
}

func generate(t *testing.T, in place, args string) summary {
	t.Helper()
	cmd, log := millrace(t, in, "gen "+args), new(strings.Builder)
	cmd.Stderr = log
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("gen %s: %v\n%s", args, err, log)
	}
	return decode(t, string(out))
}

func requireFailure(t *testing.T, args string, status int, words string) {
	t.Helper()
	cmd := millrace(t, exec.Command, "gen "+args)
	if out, _ := cmd.CombinedOutput(); cmd.ProcessState.ExitCode() != status || !strings.Contains(string(out), words) {
		t.Errorf("gen %s: %v, want %d and %q:\n%s", args, cmd.ProcessState, status, words, out)
	}
}

// receive starts a receiver, and returns what stops it.
func receive(t *testing.T, in place, args string) (stop func() summary) {
	d := testutil.Start(t, millrace(t, in, "run --output verify "+args))
	return func() summary {
		t.Helper()
		if d.Stop(); !strings.Contains(d.Log.String(), "\tverified\t") {
			t.Error("the verdict is not in the log")
		}
		return decode(t, d.Out.String())
	}
}

// isolate is testutil.Isolate, in parallel with the other tests.
func isolate(t *testing.T) bool {
	t.Parallel()
	return testutil.Isolate(t)
}
