package doctor

import (
	"cmp"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"time"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/backend/mlx5"
	"github.com/millrace-io/millrace/internal/backend/mlx5/discover"
	"github.com/millrace-io/millrace/internal/backend/mlx5/rdmanl"
	"github.com/millrace-io/millrace/internal/host"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// defaultFrames is a queue's receive ring, spares and send ring, as the engine
// sizes them by default.
const defaultFrames = 4096 + 1024 + 1024

// A Card is the RDMA side of a ConnectX port.
type Card struct {
	Device       string            `json:"device"`
	Port         int               `json:"port"`
	Firmware     string            `json:"firmware,omitempty"`
	Capabilities map[string]bool   `json:"capabilities,omitempty"`
	Counters     map[string]uint64 `json:"counters,omitempty"`
	// ClockOffset is how far the card's own clock is ahead of the host's.
	ClockOffset *time.Duration `json:"clock_offset_ns,omitempty"`
}

// examine tries the back ends in the engine's order.
func (x *exam) examine(link host.Link) Interface {
	netdev := x.Netdev(link)
	i := Interface{
		Name: link.Name, Kind: link.Kind, Driver: netdev.Driver, MTU: link.MTU, Queues: link.RXQueues, NUMANode: -1,
		Counters: netdev.Counters, Backend: "socket", WhyNot: map[string]string{}, Checks: []Check{checkLink(link)},
	}
	if ports := x.found.Physical(link); len(ports) > 0 {
		i.NUMANode, i.NearCPUs = discover.Locality(x.kernel.Sysfs(), ports[0].Name)
		if p := x.found.Provider(ports[0]); p != nil {
			i.Provider = p.Name
		}
	}
	if i.WhyNot["mlx5"] = x.tryMLX5(&i, link); i.WhyNot["mlx5"] == "" {
		i.Backend = "mlx5"
	} else if i.WhyNot["afxdp"] = x.tryXDP(&i, link); i.WhyNot["afxdp"] == "" {
		i.Backend = "afxdp"
	} else {
		i.lockedBytes = 0
		if netdev.GRO && !link.Loopback {
			i.Checks = append(i.Checks, Check{"gro", Warn, "GRO merges the TCP segments inside GRE before a socket sees them; this matters only to the rule `gre`", "ethtool -K " + shellWord(link.Name) + " gro off"})
		}
	}
	maps.DeleteFunc(i.WhyNot, func(_, obstacle string) bool { return obstacle == "" })
	if !slices.ContainsFunc(i.Checks, func(c Check) bool { return c.Name == "mtu" }) {
		whole := max(0, min(link.MTU, 0xffff)-packet.IPv4Size-packet.UDPSize)
		i.Checks = append(i.Checks, Check{"mtu", OK, fmt.Sprintf("IPv4 payloads of up to %d bytes arrive in one piece", whole), ""})
	}
	if x.UDP != nil {
		i.Backend = "none"
	}
	return i
}

// tryMLX5 adds what it finds to i, and returns the obstacle if there is one.
func (x *exam) tryMLX5(i *Interface, link host.Link) string {
	card, err := x.found.Find(link.Name)
	if err != nil {
		return err.Error()
	}
	const hugePage, queueEntries = 2 << 20, 1 << 20
	frames := defaultFrames * backend.FrameStride(backend.FrameRoom(card.Physical.MTU))
	i.lockedBytes = mem.RoundUp(frames, hugePage) + queueEntries
	memlock := x.checkMemlock("mlx5", i.lockedBytes)
	i.Checks = append(i.Checks, memlock)
	i.Card = &Card{Device: card.Port.Device, Port: int(card.Port.Number), Counters: x.portCounters(card)}

	caps, err := mlx5.Probe(x.kernel, card)
	if i.Card.Firmware = caps.Firmware; caps.Firmware != "" {
		i.Card.Capabilities = map[string]bool{
			"rss": caps.Toeplitz, "gre_offload": caps.GRE, "checksum_offload": caps.Checksums, "multi_packet": caps.MultiPacket, "timestamps": caps.Clock,
			"vxlan_offload": caps.VXLAN, "geneve_offload": caps.Geneve, "end_padding": caps.EndPadding,
		}
	}
	if err != nil {
		return card.Port.Device + ": " + err.Error()
	}
	if caps.Clock {
		i.Checks = append(i.Checks, x.checkClock(i.Card, card))
	}
	if card.Virtual {
		i.Checks = append(i.Checks, Check{"trust", Unknown, mlx5.ErrUntrusted.Error() + "; only promiscuous mode needs that", ""})
	}
	i.Checks = append(i.Checks, x.checkPort(card)...)
	return cmp.Or(x.lacks(mlx5Capabilities), obstacleIn(memlock))
}

func (x *exam) checkClock(report *Card, card *discover.Card) Check {
	offset, err := mlx5.ClockOffset(x.kernel, card)
	if err != nil {
		return Check{"clock", Warn, "packets get the host's time rather than the card's: " + err.Error(), ""}
	}
	report.ClockOffset = &offset
	side := "ahead of"
	if offset < 0 {
		side = "behind"
	}
	detail := fmt.Sprintf("the card's is %v %s the host's; packets' times are corrected for that, unless mlx5.raw_clock is set", offset.Abs().Round(time.Microsecond), side)
	return Check{"clock", OK, detail, ""}
}

// checkPort returns nothing for a port that has no counters of its own.
func (x *exam) checkPort(card *discover.Card) []Check {
	counts, ok, err := mlx5.ReadPort(x.kernel, card.Physical.Name)
	switch {
	case err != nil:
		return []Check{{"port", Unknown, err.Error(), ""}}
	case !ok:
		return nil
	}
	detail := fmt.Sprintf("since the card started, it has discarded %d frames, sent %d pause frames and received %d", counts.Discards, counts.PauseSent, counts.PauseReceived)
	return []Check{{"port", OK, detail, ""}}
}

func obstacleIn(c Check) string {
	if c.Status == OK {
		return ""
	}
	return c.Detail
}

// portCounters asks netlink, and failing that sysfs.
func (x *exam) portCounters(card *discover.Card) map[string]uint64 {
	if conn, err := rdmanl.Dial(x.kernel); err == nil {
		defer conn.Close()
		if counters, err := conn.PortCounters(card.Port); err == nil && card.ByNetlink {
			return counters
		}
	}
	counters, dir := map[string]uint64{}, fmt.Sprintf("class/infiniband/%s/ports/%d/hw_counters", card.Port.Device, card.Port.Number)
	files, _ := fs.ReadDir(x.kernel.Sysfs(), dir)
	for _, f := range files {
		if n, ok := readNumber(x.kernel.Sysfs(), dir+"/"+f.Name()); ok && f.Name() != "lifespan" { // a setting
			counters[f.Name()] = n
		}
	}
	return counters
}
