package output

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/millrace-io/millrace/flow"
)

// FlowOutputs is a flow and where its packets go.
type FlowOutputs struct {
	Name    string
	Rule    flow.Rule
	Outputs []Spec
}

// A CheckError blames flows[Flow].Outputs[Output].
type CheckError struct {
	Flow, Output int
	Err          error
}

func (e *CheckError) Error() string { return e.Err.Error() }
func (e *CheckError) Unwrap() error { return e.Err }

// Check refuses outputs that would feed a flow back into itself, or spoil each
// other's files. Flows may share an equal Spec. The error is a *CheckError.
func Check(flows []FlowOutputs) error {
	if err := checkFiles(flows); err != nil {
		return err
	}
	return checkLoops(flows)
}

func blame(flows []FlowOutputs, f, o int, err error) error {
	return &CheckError{f, o, fmt.Errorf("output %v: %w", flows[f].Outputs[o], err)}
}

func checkFiles(flows []FlowOutputs) error {
	var writers []Spec
	var places []place
	for f := range flows {
		for o, s := range flows[f].Outputs {
			if slices.Contains(flows[f].Outputs[:o], s) {
				return blame(flows, f, o, errors.New("the flow has it twice; remove one"))
			}
			if s.File == "" || s.File == os.DevNull || slices.Contains(writers, s) {
				continue
			}
			p := placeOf(s.File)
			if i := slices.IndexFunc(places, p.same); i >= 0 {
				what := "that file"
				if p.path == "-" {
					what = "standard output"
				}
				return blame(flows, f, o, fmt.Errorf("output %v writes to %s too; give each a file of its own", writers[i], what))
			}
			writers, places = append(writers, s), append(places, p)
		}
	}
	return nil
}

// A place is a file, which need not exist yet.
type place struct {
	path string
	info os.FileInfo
}

func placeOf(path string) place {
	if path == "-" || path == "/dev/stdout" {
		info, _ := os.Stdout.Stat()
		return place{"-", info}
	}
	info, _ := os.Stat(path)
	if absolute, err := filepath.Abs(path); err == nil {
		path = absolute
	}
	if dir, err := filepath.EvalSymlinks(filepath.Dir(path)); err == nil {
		path = filepath.Join(dir, filepath.Base(path))
	}
	return place{path, info}
}

func (p place) same(o place) bool { return p.path == o.path || os.SameFile(p.info, o.info) }
