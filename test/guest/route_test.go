//go:build vm

package guest

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/millrace-io/millrace/internal/testutil"
)

// TestVMRoutes runs the router's tests that need VLAN, GRE and bond devices.
func TestVMRoutes(t *testing.T) {
	binary := filepath.Join(t.TempDir(), "route.test")
	testutil.Sh(t, fmt.Sprintf("CGO_ENABLED=0 go test -c -tags guest -o '%s' ../../internal/host/route", binary))
	out := testutil.RunGuest(t, nil, fmt.Sprintf("modprobe -a veth 8021q ip_gre ip6_gre bonding && '%s' -test.run Guest -test.v", binary), "")
	if !strings.Contains(out, "--- PASS: TestGuestDevices") {
		t.Errorf("the tests did not run:\n%s", out)
	}
}
