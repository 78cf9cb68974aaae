package tap

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"strings"

	"github.com/gopacket/gopacket/pcapgo"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// Print writes a line for each packet of a tap's stream. The rule, which may be
// nil, tells of a tunnel on an unusual port.
func Print(out io.Writer, pcapng io.Reader, rule *flow.Rule) error {
	in, err := pcapgo.NewNgReader(pcapng, pcapgo.NgReaderOptions{})
	for err == nil {
		frame, info, options, readErr := in.ZeroCopyReadPacketDataWithOptions()
		if readErr != nil {
			err = readErr
			break
		}
		line := info.Timestamp.Local().Format("15:04:05.000000 ") + describe(frame, rule)
		if len(options.Comments) > 0 {
			line += ", dropped: " + options.Comments[0]
		}
		_, err = fmt.Fprintln(out, line)
	}
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) { // a slow tap's stream is cut off
		return nil
	}
	return err
}

// describe shows nothing of a payload, which could hold commands for the terminal.
func describe(frame []byte, rule *flow.Rule) string {
	if len(frame) == 0 {
		return "a packet whose bytes are gone"
	}
	var h packet.Headers
	reason := h.Parse(frame)
	if reason == drop.None && h.Encap == packet.Plain {
		if tunnel := tunnelOn(h.DstPort(frame), rule); tunnel != flow.NoTunnel {
			opened := h
			if why := opened.Open(frame, tunnel); opened.Tunnel != flow.NoTunnel {
				h, reason = opened, why
			}
		}
	}
	var line strings.Builder
	if h.VLAN != 0 {
		fmt.Fprintf(&line, "vlan %d ", h.VLAN)
	}
	ip := h.Outer
	if h.Tunnel != flow.NoTunnel {
		fmt.Fprintf(&line, "%v %v > %v", h.Tunnel, ip.Src(frame), ip.Dst(frame))
		if h.HasKey {
			fmt.Fprintf(&line, " key %d", h.Key)
		}
		line.WriteString(": ")
		ip = h.Inner
	}
	switch {
	case reason == drop.None:
		srcPort := uint16(frame[ip.Next])<<8 | uint16(frame[ip.Next+1])
		src, dst := netip.AddrPortFrom(ip.Src(frame), srcPort), netip.AddrPortFrom(ip.Dst(frame), h.DstPort(frame))
		fmt.Fprintf(&line, "%v > %v UDP, length %d", src, dst, h.PayloadLen)
	case ip.At != 0:
		fmt.Fprintf(&line, "%v > %v protocol %d, frame length %d", ip.Src(frame), ip.Dst(frame), ip.Protocol, len(frame))
	default:
		fmt.Fprintf(&line, "no IP packet, frame length %d", len(frame))
	}
	return line.String()
}

func tunnelOn(port uint16, rule *flow.Rule) flow.Tunnel {
	candidates := []flow.Rule{{Tunnel: flow.VXLAN}, {Tunnel: flow.Geneve}}
	if rule != nil {
		candidates = append([]flow.Rule{*rule}, candidates...)
	}
	for _, r := range candidates {
		if port != 0 && r.TunnelPort() == port {
			return r.Tunnel
		}
	}
	return flow.NoTunnel
}
