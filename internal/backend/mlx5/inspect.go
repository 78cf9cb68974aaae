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

// RX returns a receive queue. Each tile's first has the tile's number.
func (d Inspector) RX(queue int) *ring.RX { return d.tiles[queue].rx }

// TX returns a tile's send queue, which Restart replaces.
func (d Inspector) TX(tile int) *ring.TX { return d.tiles[tile].tx }

// Tag returns the mark on the completions of what a flow's rule took.
func (d Inspector) Tag() uint32 { return d.tag }

// SteerOwn replaces the card's rules with those of one flow, for frames from one
// source address only. It cannot be mixed with Add.
func (d Inspector) SteerOwn(f flow.Rule, scope *backend.Scope, from [6]byte) error {
	wanted := map[rule]bool{}
	for _, r := range flowTable(d).RuleEntries(f, scope) {
		r.match = r.match.From(from)
		wanted[r] = true
	}
	return d.setRules(&d.rssTable, wanted)
}

// CountOwn is SteerOwn with the card's counter on the rules. It returns false if
// the card has none.
func (d Inspector) CountOwn(f flow.Rule, scope *backend.Scope, from [6]byte) (read func() (uint64, error), ok bool, err error) {
	d.matches.add([]flow.Rule{f})
	counter := d.matches.byRule[f]
	if counter == nil {
		return nil, false, nil
	}
	if err := d.setRules(&d.rssTable, nil); err != nil { // equal rules would be merged
		return nil, false, err
	}
	read = func() (uint64, error) { return d.verbs.FlowPackets(counter.FlowCounter) }
	return read, true, d.SteerOwn(f, scope, from)
}

// CatchOwn takes what comes from one source address to dst and no flow's rule wants,
// which the kernel could otherwise answer or forward. It hashes as a UDP rule
// does, marks with another tag, and lasts until a receive queue is rebuilt.
func (d Inspector) CatchOwn(dst netip.Addr, from [6]byte) error {
	const afterEveryRule = priorityCatchAll + 2
	match := uverbs.Match{}.Ethernet(d.card.Physical.MAC, 0).From(from).IP(dst.Is6(), netip.Prefix{}, dst, 0)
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
