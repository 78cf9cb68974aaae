package selftest

import (
	"fmt"
	"net/netip"

	"github.com/millrace-io/millrace/internal/wire/reference"
	"github.com/millrace-io/millrace/rss"
)

const errNoGRE = untried("the card does not look inside GRE")

func rssChecks() []check {
	return []check{
		{name: "rss_outer", setup: threeTiles, run: func(r *rig) (string, error) { return r.checkHashes(plain4, plain6) }},
		{name: "rss_inner", setup: threeTiles, run: func(r *rig) (string, error) {
			if err := r.steerInsideGRE(); err != nil {
				return "", err
			}
			return r.checkHashes(gre4, gre6, gre4in6, gre6in6)
		}},
		{name: "rss_erspan", setup: threeTiles, run: checkTunnelHash},
		{name: "rss_table", setup: threeTiles, run: checkTable},
	}
}

func (r *rig) steerInsideGRE() error {
	if !r.has("gre_offload") {
		return errNoGRE
	}
	return r.steer("gre/udp:9000")
}

// flows returns a batch whose frames differ in their source port.
func (r *rig) flows(s frameSpec) (batch []probe) {
	for i := range uint16(batchSize) {
		s.srcPort = srcPort + i*997
		batch = append(batch, r.frame(s))
	}
	return batch
}

func (r *rig) checkHashes(specs ...frameSpec) (string, error) {
	for _, s := range specs {
		batch := r.flows(s)
		for i, a := range r.loop(batch...) {
			if err := r.delivered(a, batch[i]); err != nil {
				return "", fmt.Errorf("%v: %w", s, err)
			}
			if want := r.key.Hash(batch[i].src, batch[i].dst); a.Hash != want {
				return "", fmt.Errorf("%v: the hash is %#08x, not %#08x; the card hashed %s", s, a.Hash, want, r.hashed(a, s, batch[i]))
			}
		}
	}
	return fmt.Sprintf("%d hashes equal package rss's", len(specs)*batchSize), nil
}

func checkTunnelHash(r *rig) (string, error) {
	if err := r.steer("erspan"); err != nil {
		return "", err
	}
	for _, s := range []frameSpec{{tunnel: reference.ERSPAN2}, {tunnel: reference.ERSPAN2, outerV6: true}} {
		frame := r.frame(s)
		a := r.one(frame)
		if err := r.delivered(a, frame); err != nil {
			return "", fmt.Errorf("%v: %w", s, err)
		}
		if a.Hash != r.outerHash(s) {
			return "", fmt.Errorf("%v: the card hashed %s", s, r.hashed(a, s, frame))
		}
	}
	return "the card hashed the tunnel's addresses", nil
}

// checkTable goes by the card's own hash, so that a wrong hash does not fail it too.
func checkTable(r *rig) (string, error) {
	table, err := rss.NewTable(r.setup.tiles, r.TableSize())
	if err != nil {
		return "", err
	}
	batch := r.flows(plain4)
	for i, a := range r.loop(batch...) {
		if err := r.delivered(a, batch[i]); err != nil {
			return "", err
		}
		if want := table.Tile(a.Hash); a.tile != want {
			return "", fmt.Errorf("hash %#08x went to tile %d, but its low bits name tile %d", a.Hash, a.tile, want)
		}
	}
	return fmt.Sprintf("the hash's low bits chose among %d entries for %d flows", len(table), batchSize), nil
}

func (r *rig) addressHash(src, dst netip.Addr) uint32 {
	return r.key.Hash(netip.AddrPortFrom(src, 0), netip.AddrPortFrom(dst, 0))
}

func (r *rig) outerHash(s frameSpec) uint32 {
	return r.addressHash(r.addr(s.outerV6, otherSender), r.addr(s.outerV6, target))
}

// hashed names the fields that give an arrival's hash.
func (r *rig) hashed(a arrival, s frameSpec, f probe) string {
	fields := "something else"
	switch a.Hash {
	case 0:
		fields = "nothing"
	case r.key.Hash(f.src, f.dst):
		fields = "addresses and ports"
	case r.addressHash(f.src.Addr(), f.dst.Addr()):
		fields = "addresses"
	case r.outerHash(s):
		fields = "the tunnel's addresses"
	}
	return fmt.Sprintf("%s (type %#02x)", fields, a.HashType)
}
