package output

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/app/output/file"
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
	var places []file.Place
	for f := range flows {
		for o, s := range flows[f].Outputs {
			if slices.Contains(flows[f].Outputs[:o], s) {
				return blame(flows, f, o, errors.New("the flow has it twice; remove one"))
			}
			if s.File == "" || s.File == os.DevNull || slices.Contains(writers, s) {
				continue
			}
			p := file.PlaceOf(s.File)
			if i := slices.IndexFunc(places, p.Same); i >= 0 {
				what := "that file"
				if p.IsStdout() {
					what = "standard output"
				}
				return blame(flows, f, o, fmt.Errorf("output %v writes to %s too; give each a file of its own", writers[i], what))
			}
			writers, places = append(writers, s), append(places, p)
		}
	}
	return nil
}
