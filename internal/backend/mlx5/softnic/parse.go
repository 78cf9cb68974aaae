package softnic

const (
	typeIPv4, typeIPv6, typeEthernet = 0x0800, 0x86dd, 0x6558
	protocolUDP, protocolGRE         = 17, 47

	ethernetSize, tagSize, udpSize = 14, 4, 8
)

// A key is the fields that rules can match: the outer layer's, the inner
// layer's, then the tunnel's. Ports come first, as they tell most rules apart.
type key [2*layerSize + 16]byte

const (
	keySrcPort, keyDstPort             = 0, 2
	keyVersion, keyProtocol            = 4, 5
	keyFragment                        = 6
	keySrcMAC                          = 14
	keyTagged                          = 7
	keyDstMAC, keyEtherType, keyTagTCI = 8, 20, 22
	keySrcIP, keyDstIP                 = 24, 40
	layerSize                          = 56
	keyGREProtocol, keyGREKey          = 2 * layerSize, 2*layerSize + 2
	keyVXLAN, keyGeneve                = 2*layerSize + 8, 2*layerSize + 12
)

// The bits of keyTagged, for the first tag.
const customerTag, serviceTag = 1, 2

const (
	outer = iota
	inner
)

// A layer is an IP packet, outside or inside a tunnel.
type layer struct {
	at, next, end int // the header, what follows its extensions, and its stated end
	version       uint8
	protocol      uint8
	fragment      bool
	later         bool // a fragment other than the first
	routed        bool // a routing header hides the address that checksums cover
	hasUDP        bool
	l3OK, l4OK    bool
}

// parsed is what the card's parser makes of a frame. It steers by whatever
// headers are there, and leaves wrong lengths to the checksum bits.
type parsed struct {
	key    key
	layers [2]layer
	cfg    *Config
}

func (cfg *Config) parsesUDPTunnels() bool { return !cfg.NoGRE && !cfg.NoUDPTunnels }

func (p *parsed) parse(frame []byte, cfg *Config) {
	p.cfg = cfg
	etherType, at := p.ethernet(frame, 0, outer)
	p.ip(frame, at, etherType, outer)
	switch l := &p.layers[outer]; {
	case cfg.NoGRE || l.fragment:
	case l.protocol == protocolGRE && l.next+4 <= len(frame):
		p.gre(frame, l)
	case l.hasUDP && cfg.parsesUDPTunnels() && l.next+udpSize+8 <= len(frame):
		p.udpTunnel(frame, l.next+udpSize)
	}
}

// udpTunnel knows VXLAN and Geneve by their usual ports.
func (p *parsed) udpTunnel(frame []byte, at int) {
	const vxlanPort, genevePort = 4789, 6081
	header := frame[at:][:8]
	etherType := uint16(typeEthernet)
	switch port := be.Uint16(p.key[keyDstPort:]); {
	case port == vxlanPort:
		copy(p.key[keyVXLAN:], header[4:7])
	case port == genevePort && header[0]>>6 == 0:
		copy(p.key[keyGeneve:], header[4:7])
		etherType = be.Uint16(header[2:])
		at += 4 * int(header[0])
	default:
		return
	}
	p.inside(frame, at+len(header), etherType)
}

func (p *parsed) gre(frame []byte, l *layer) {
	const hasChecksum, hasKey, hasSequence, routingOrVersion = 0x8000, 0x2000, 0x1000, 0x4007
	flags := be.Uint16(frame[l.next:])
	etherType := be.Uint16(frame[l.next+2:])
	be.PutUint16(p.key[keyGREProtocol:], etherType)
	keyAt := l.next + 4 + int(bit(flags&hasChecksum != 0, 4))
	at := keyAt + int(bit(flags&hasKey != 0, 4)+bit(flags&hasSequence != 0, 4))
	if flags&routingOrVersion != 0 || at > len(frame) {
		return
	}
	if flags&hasKey != 0 {
		copy(p.key[keyGREKey:][:4], frame[keyAt:])
	}
	p.inside(frame, at, etherType)
}

func (p *parsed) inside(frame []byte, at int, etherType uint16) {
	if at > len(frame) {
		return
	}
	if etherType == typeEthernet {
		etherType, at = p.ethernet(frame, at, inner)
	}
	p.ip(frame, at, etherType, inner)
}

func isTag(etherType uint16) bool {
	return etherType == 0x8100 || etherType == 0x88a8 || etherType == 0x9100
}

// ethernet returns the type and offset of what follows the header and its tags.
func (p *parsed) ethernet(frame []byte, at, depth int) (etherType uint16, next int) {
	key := p.key[depth*layerSize:]
	next = at + ethernetSize
	if next > len(frame) {
		return 0, 0
	}
	copy(key[keyDstMAC:][:12], frame[at:])
	for etherType = be.Uint16(frame[next-2:]); isTag(etherType) && next+tagSize <= len(frame); next += tagSize {
		if key[keyTagged] == 0 {
			key[keyTagged] = bit(etherType == 0x8100, customerTag) | bit(etherType != 0x8100, serviceTag)
			copy(key[keyTagTCI:][:2], frame[next:])
		}
		etherType = be.Uint16(frame[next+2:])
	}
	be.PutUint16(key[keyEtherType:], etherType)
	return etherType, next
}

func (p *parsed) ip(frame []byte, at int, etherType uint16, depth int) {
	l, key, b := &p.layers[depth], p.key[depth*layerSize:], frame[at:]
	switch {
	case etherType == typeIPv4 && len(b) >= 20 && b[0]>>4 == 4 && b[0]&0xf >= 5:
		l.version, l.protocol, l.fragment = 4, b[9], be.Uint16(b[6:])&0x3fff != 0
		l.at, l.next, l.end = at, at+4*int(b[0]&0xf), at+int(be.Uint16(b[2:]))
		l.later = be.Uint16(b[6:])&0x1fff != 0
		copy(key[keySrcIP:][:4], b[12:16])
		copy(key[keyDstIP:][:4], b[16:20])
	case etherType == typeIPv6 && len(b) >= 40 && b[0]>>4 == 6:
		l.version, l.protocol = 6, b[6]
		l.at, l.next, l.end = at, at+40, at+40+int(be.Uint16(b[4:]))
		copy(key[keySrcIP:][:32], b[8:40])
		l.skipExtensions(frame)
	default:
		return
	}
	key[keyVersion], key[keyProtocol] = l.version, l.protocol
	key[keyFragment] = bit(l.fragment, 1)
	readable := !l.fragment || p.cfg.FirstFragments && !l.later
	l.hasUDP = l.protocol == protocolUDP && readable && l.next+udpSize <= len(frame)
	if l.hasUDP {
		copy(key[keySrcPort:][:4], frame[l.next:][:4])
	}
}

func (l *layer) skipExtensions(frame []byte) {
	const hopByHop, routing, fragment, authentication, destination = 0, 43, 44, 51, 60
	for !l.fragment && l.next+8 <= len(frame) {
		b, size := frame[l.next:], 8
		switch l.protocol {
		case hopByHop, routing, destination:
			size += 8 * int(b[1])
			l.routed = l.routed || l.protocol == routing
		case authentication:
			size += 4 * int(b[1])
		case fragment:
			l.fragment = be.Uint16(b[2:])&^6 != 0
			l.later = be.Uint16(b[2:])>>3 != 0
		default:
			return
		}
		l.protocol, l.next = b[0], l.next+size
	}
}
