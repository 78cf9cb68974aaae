//go:build vm

package interop

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/internal/testutil"
)

const (
	guestTransferSize = 10_000_000
	quicPort          = 4433
	roleVariable      = "MILLRACE_INTEROP_ROLE"
)

// TestMLX5 runs itself again at both ends of the guest's cable.
func TestMLX5(t *testing.T) {
	ready := filepath.Join(os.Getenv("VM_SHARE"), "ready")
	switch os.Getenv(roleVariable) {
	case "guest":
		e := start(t, engine.Config{Backend: engine.MLX5, Interface: testutil.HostLink})
		serveDNS(t, listen(t, e, "", 53))
		c := listen(t, e, testutil.HostIP4, quicPort)
		testutil.Check(t, os.WriteFile(ready, nil, 0o644))
		testutil.Check(t, serveQUIC(t.Context(), c, guestTransferSize))
		checkRings(t, e, guestTransferSize/1500)
	case "peer":
		for _, err := os.Stat(ready); err != nil; _, err = os.Stat(ready) {
			time.Sleep(50 * time.Millisecond) // until the run's own timeout
		}
		dig(t, exec.Command, testutil.HostIP4, 53)
		c, err := listenByKernel(t, testutil.PeerIP4)
		testutil.Check(t, err)
		testutil.Check(t, dialQUIC(t.Context(), c, &net.UDPAddr{IP: net.ParseIP(testutil.HostIP4), Port: quicPort}, guestTransferSize))
	default:
		testutil.NeedTool(t, "dig")
		self, err := os.Executable()
		testutil.Check(t, err)
		as := func(role string) string {
			return fmt.Sprintf("%s=%s '%s' -test.v -test.run '^TestMLX5$'", roleVariable, role, self)
		}
		t.Log(testutil.RunGuest(t, []string{"--timeout", "480"}, as("guest"), as("peer")))
	}
}
