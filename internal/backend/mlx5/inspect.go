package mlx5

import (
	"net/netip"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/backend/mlx5/ring"
	"github.com/millrace-io/millrace/internal/backend/mlx5/uverbs"
)

// An Inspector opens a device's insides to the self-test.
type Inspector struct{ *Device }

// Caps returns what the card and the kernel offered.
func (d Inspector) Caps() uverbs.Caps { return d.verbs.Caps }

// RX returns a tile's receive queue.
func (d Inspector) RX(tile int) *ring.RX { return d.tiles[tile].rx }

// TX returns a tile's send queue, which Restart replaces.
func (d Inspector) TX(tile int) *ring.TX { return d.tiles[tile].tx }

// Tag returns the mark on the completions of what a flow's rule took.
func (d Inspector) Tag() uint32 { return d.tag }

// SteerOwn replaces the card's rules with those of one flow, for frames from the
// port's own address only. It cannot be mixed with Add.
func (d Inspector) SteerOwn(f flow.Rule, scope *backend.Scope) error {
	wanted := map[rule]bool{}
	for _, r := range d.can.lower(f, scope) {
		r.match = r.match.From(d.card.Physical.MAC)
		wanted[r] = true
	}
	return d.setRules(&d.rssTable, wanted)
}

// CatchOwn takes what the port sends to itself at dst and no flow's rule wants,
// which the kernel could otherwise answer or forward. It hashes as a UDP rule
// does, marks with another tag, and lasts until a receive queue is rebuilt.
func (d Inspector) CatchOwn(dst netip.Addr) error {
	const afterEveryRule = priorityCatchAll + 2
	mac := d.card.Physical.MAC
	match := uverbs.Match{}.Ethernet(mac, 0).From(mac).IP(dst.Is6(), netip.Prefix{}, dst, 0)
	qp, err := d.queuePair(&d.rssTable, destination{familyHash(dst.Is6()) | uverbs.HashUDP, everyTile})
	if err != nil {
		return withFix(err)
	}
	handle, err := d.verbs.CreateFlow(qp, match, afterEveryRule, d.tag%2+1)
	if err == nil {
		d.rssTable.close.Push(func() error { return d.verbs.DestroyFlow(handle) })
	}
	return withFix(err)
}

// PortOutOfBuffer reads the port's shared counter, whether or not Drops uses it.
func (d Inspector) PortOutOfBuffer() (uint32, error) {
	if d.port.dropCounter == nil {
		return 0, d.port.err
	}
	return d.port.read()
}

// ResetSenderUnqueried tries [uverbs.Context.ResetQPUnqueried]. The device must
// then be closed.
func (d Inspector) ResetSenderUnqueried(tile int) error {
	return d.verbs.ResetQPUnqueried(d.tiles[tile].sender.Queue)
}
