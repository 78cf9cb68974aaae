//go:build vm

package outputs

import (
	"testing"

	"github.com/millrace-io/millrace/internal/testutil"
)

func TestVMNfcapdGetsEveryRecordThroughBypass(t *testing.T) {
	testutil.NeedTool(t, "nfcapd", "nfdump", "ss")
	share := t.TempDir()
	near, far := drillCommands(t, "$VM_SHARE", "mlx5")
	testutil.RunGuest(t, []string{"--share", share}, near, far)
	checkDrillSummary(t, share, "mlx5")
}
