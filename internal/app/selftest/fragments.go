package selftest

import (
	"fmt"

	"github.com/millrace-io/millrace/internal/wire/reference"
)

// fragmentChecks fail a card that takes a fragment, as the kernel could then
// never put its datagram together.
func fragmentChecks() (checks []check) {
	for _, c := range []struct {
		name, rule string
		specs      []frameSpec
	}{
		{"port", "udp:9000", []frameSpec{plain4, plain6}},
		{"any_port", "udp:*", []frameSpec{plain4, plain6}},
		{"gre", "gre", []frameSpec{gre4, gre4in6}},
		{"vxlan", "vxlan", []frameSpec{{tunnel: reference.VXLAN}, {tunnel: reference.VXLAN, outerV6: true}}},
	} {
		checks = append(checks, check{name: "fragments_" + c.name, setup: threeTiles, run: func(r *rig) (string, error) {
			return r.checkFragments(c.rule, c.specs)
		}})
	}
	return checks
}

func (r *rig) checkFragments(rule string, specs []frameSpec) (string, error) {
	if err := r.steer(rule); err != nil {
		return "", err
	}
	for _, s := range specs {
		for i, frame := range []probe{r.frame(s).fragmented(0, true), r.frame(s).fragmented(100, false)} {
			which := [...]string{"first", "last"}[i]
			a := r.one(frame)
			if err := r.returned(a, frame.bytes); err != nil {
				return "", fmt.Errorf("a %s fragment (%v): %w", which, s, err)
			}
			if a.steered {
				return "", fmt.Errorf("%s took a %s fragment (%v), so fragmented datagrams would be lost; use the afxdp back end for them", rule, which, s)
			}
		}
	}
	return rule + " left first and last fragments of both families", nil
}
