//go:build vm

package parity

import (
	"maps"
	"slices"
	"testing"

	"github.com/millrace-io/millrace/internal/backend/mlx5/softnic"
)

func TestParity(t *testing.T) {
	if !onEachKernel(t) {
		return
	}
	kernel, soft := realSide(t), softSide(t, softnic.Config{})
	for _, s := range []*side{kernel, soft} {
		wholeDriver(s)
		for scene := range scenes {
			mutate(s, scene)
		}
		privileges(s)
		for _, script := range []func(*fixture){capabilities, objectsInUse, states, rules, matchers, sizes, mappings, rdmaNetlink, removal} {
			s.withQueues(script)
		}
	}
	questions := maps.Clone(soft.answers)
	maps.Copy(questions, kernel.answers)
	excused, used := 0, map[int]bool{}
	for _, question := range slices.Sorted(maps.Keys(questions)) {
		if want, got := kernel.answers[question], soft.answers[question]; want == got {
			continue
		} else if i := slices.IndexFunc(exceptions, func(e exception) bool { return e.covers(question, want, got) }); i >= 0 {
			excused, used[i] = excused+1, true
		} else {
			t.Errorf("%s: the kernel says %q, and the software NIC %q", question, want, got)
		}
	}
	for i, e := range exceptions {
		if !used[i] {
			t.Errorf("the exception for %q is no longer needed", e.question)
		}
	}
	t.Logf("%d questions, of which %d are exceptions", len(questions), excused)
}
