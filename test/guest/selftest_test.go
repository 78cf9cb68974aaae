//go:build vm

package guest

import (
	"regexp"
	"strings"
	"testing"

	"github.com/millrace-io/millrace/internal/testutil"
)

func TestVMSelftest(t *testing.T) {
	const everyCard = `SIMULATED|passed, 0 failed|fragments_any_port +udp:. left|fragments_gre +gre left|steer_tile +frames|recover_receive .*512 frames came|recover_send .*512 frames came|overrun_port .*\(port \+128, QP-bound \+0`
	for name, c := range map[string]struct{ switches, says string }{
		"6.12":     {"--kernel=6.12 --devx", `overrun_after_repair .*\(port \+0, QP-bound \+0, DEVX \+128\)|rss_inner +256 hashes|path_striding +\d+ frames|flow_counter +the card counted|geneve_offload +true`},
		"6.1":      {"--kernel=6.1 --old-steering", `flow_matchers +false|vxlan_offload +true|overrun_after_repair .*\(port \+128|rss_inner +256 hashes|path_inline +\d+ frames`},
		"old card": {"--inline=l2 --no-gre", `rss_inner +the card does not look|path_multi_packet +the card or the kernel does not`},
	} {
		t.Run(name, func(t *testing.T) {
			// The self-test uses wrong memory keys on purpose.
			switches := append(strings.Fields(c.switches), testutil.AllowFaults)
			report := testutil.RunGuest(t, switches, testutil.Millrace(t)+" selftest --interface eth0", "")
			for pattern := range strings.SplitSeq(everyCard+"|"+c.says, "|") {
				if !regexp.MustCompile(pattern).MatchString(report) {
					t.Errorf("the report lacks %q", pattern)
				}
			}
			for line := range strings.Lines(report) {
				if strings.Contains(line, "card: fault:") && !strings.Contains(line, "key") {
					t.Error(line)
				}
			}
			t.Log(report)
		})
	}
}
