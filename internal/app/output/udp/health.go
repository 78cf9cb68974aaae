package udp

import (
	"net/netip"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/millrace-io/millrace/internal/app/output/kind"
	"github.com/millrace-io/millrace/internal/app/output/probe"
	"github.com/millrace-io/millrace/internal/app/output/resolve"
)

// The events.
const (
	memberDown = "member_down"
	memberUp   = "member_up"
)

// A health is the verdict of probe= on one destination, which is up until a check fails.
type health struct {
	env     kind.Env
	target  probe.Target
	changed func()
	cancel  func() // nil while there is no address to check
	down    atomic.Bool
}

// follow checks the destination's new address. Calls to it and to stop never overlap.
func (h *health) follow(now resolve.Result) {
	if h.cancel != nil && now.Addr == h.target.Addr {
		return
	}
	h.stop()
	h.target.Addr = now.Addr
	if now.Addr == (netip.Addr{}) {
		h.record(now.Err)
		return
	}
	h.cancel = h.env.Probes.Follow(h.target, h.record)
}

func (h *health) record(failure error) {
	down := failure != nil
	if h.down.Swap(down) == down {
		return
	}
	h.changed()
	if down {
		h.env.Log.Error("the destination is down: it fails its probe", zap.Error(failure))
		h.env.Event(memberDown)
	} else {
		h.env.Log.Info("the destination is up again")
		h.env.Event(memberUp)
	}
}

func (h *health) stop() {
	if h.cancel != nil {
		h.cancel()
		h.cancel = nil
	}
}
