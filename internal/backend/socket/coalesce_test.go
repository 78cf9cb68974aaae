package socket

import (
	"strings"
	"testing"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/testutil"
)

func TestGROUnderAWholeGRETunnelIsWarnedOf(t *testing.T) {
	testutil.NeedTool(t, "ethtool")
	if !testutil.Isolate(t) {
		return
	}
	testutil.NewPeer(t, 1)
	testutil.Sh(t, "ip link add br0 type bridge && ip link add br1 type bridge && ip link set eth0 master br0")
	for _, c := range []struct {
		gro, rule string
		opts      Options
		warned    bool
	}{
		{"on", "gre", Options{}, true},
		{"on", "gre", Options{Interfaces: []string{"eth0"}}, true},
		{"on", "gre", Options{Interfaces: []string{"br0"}}, true},
		{"on", "gre", Options{Interfaces: []string{"br1"}}, false},
		{"on", "gre", Options{Companion: true}, false},
		{"on", "gre/udp:9000", Options{}, false},
		{"off", "gre", Options{}, false},
	} {
		t.Run(c.rule, func(t *testing.T) {
			testutil.Sh(t, "ethtool -K eth0 gro "+c.gro)
			r := newRig(t, backend.Config{}, c.opts)
			r.steer(c.rule)
			if warnings := strings.Join(r.Info().Warnings, "\n"); strings.Contains(warnings, "ethtool -K eth0 gro off") != c.warned {
				t.Errorf("%+v: the warnings are %q", c, warnings)
			}
		})
	}
}
