package afxdp

import (
	"testing"

	"github.com/millrace-io/millrace/internal/backend"
)

func TestPortCountsStartAtZeroAndNeverFall(t *testing.T) {
	var m portMeter
	for i, step := range []struct {
		driver, missed, pause uint64
		want                  backend.PortCounts
	}{
		{100, 90, 7, backend.PortCounts{}},
		{110, 100, 8, backend.PortCounts{Discards: 10, PauseSent: 1}}, // the same ten, under two names
		{110, 105, 8, backend.PortCounts{Discards: 15, PauseSent: 1}},
		{9, 1, 2, backend.PortCounts{Discards: 19, PauseSent: 3}}, // the driver was reset
	} {
		statistics := map[string]uint64{"rx_discards_phy": step.driver, "tx_pause_ctrl_phy": step.pause, "rx_packets": 1e6}
		if got := m.record(statistics, step.missed); got != step.want {
			t.Errorf("reading %d: %+v, want %+v", i, got, step.want)
		}
	}
}

func TestPortCountsOfARealInterface(t *testing.T) {
	inEachMode(t, 1, func(t *testing.T, r *rig, opts Options) {
		r.open(r.config(1), opts)
		if counts, ok := r.PortCounts(); !ok || counts != (backend.PortCounts{}) {
			t.Errorf("got %+v, %v", counts, ok)
		}
	})
}
