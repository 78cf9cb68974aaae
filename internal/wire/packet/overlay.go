package packet

import "github.com/millrace-io/millrace/internal/wire/drop"

// VXLAN (RFC 7348) and Geneve (RFC 8926) both start with eight bytes, of which
// three hold the virtual network identifier.
const (
	OverlaySize = 8
	VNIAt       = 4
	vniBits     = 24
)

const (
	vxlanHasVNI = 0x08 // in the first byte

	geneveVersion     = 0xc0 // in the first byte
	geneveOptionWords = 0x3f
	geneveControl     = 0x80 // in the second
	geneveCritical    = 0x40
)

func vniOf(b []byte) uint32 { return be.Uint32(b[VNIAt:]) >> 8 }

// parseVXLAN ignores the reserved bits, as the RFC asks. Extensions such as group
// policy use them.
func parseVXLAN(b []byte) (TunnelHeader, drop.Reason) {
	if len(b) < OverlaySize || b[0]&vxlanHasVNI == 0 {
		return TunnelHeader{}, drop.Malformed
	}
	return TunnelHeader{Encap: VXLAN, Size: OverlaySize, Carries: TypeEthernet, Key: vniOf(b), HasKey: true}, drop.None
}

func writeVXLAN(b []byte, h TunnelHeader) int {
	be.PutUint32(b, vxlanHasVNI<<24)
	be.PutUint32(b[VNIAt:], h.Key<<8)
	return OverlaySize
}

// parseGeneve steps over the options without reading them.
func parseGeneve(b []byte) (TunnelHeader, drop.Reason) {
	if len(b) < OverlaySize {
		return TunnelHeader{}, drop.Malformed
	}
	if b[0]&geneveVersion != 0 {
		return TunnelHeader{}, drop.NotUDP
	}
	h := TunnelHeader{Encap: Geneve, Key: vniOf(b), HasKey: true, Critical: b[1]&geneveCritical != 0}
	h.Size = OverlaySize + 4*uint16(b[0]&geneveOptionWords)
	if int(h.Size) > len(b) {
		return h, drop.Malformed
	}
	// A control message is for the tunnel's endpoint, and is not the tenant's data.
	if b[1]&geneveControl == 0 {
		h.Carries = be.Uint16(b[2:])
	}
	return h, drop.None
}

func writeGeneve(b []byte, h TunnelHeader) int {
	be.PutUint32(b, uint32(h.Carries))
	be.PutUint32(b[VNIAt:], h.Key<<8)
	return OverlaySize
}
