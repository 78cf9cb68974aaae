package filter

import "github.com/millrace-io/millrace/flow"

// A mask is the set of fields that a rule names, other than its source.
type mask uint8

const (
	byVLAN mask = 1 << iota
	byKey
	byPort
	byDst
	byBlock // of ports; never with byPort

	numMasks = 1 << iota

	isV6 mask = 1 << 7 // in a key only
)

// A range of ports is the aligned blocks within it, and the single ports at its ends.
const blockSize = 128

// A maskSet has a bit for each mask.
type maskSet uint32

const allMasks maskSet = 0x0f0fffff // those without both byPort and byBlock

func masksWith(fields mask) (set maskSet) {
	for s := range mask(numMasks) {
		if s&fields != 0 {
			set |= 1 << s
		}
	}
	return set & allMasks
}

// An entry's kind is the tunnel of its datagrams, that plus kindWhole for a
// whole tunnel, or kindHost.
const (
	maxTunnels = 16 // values of flow.Tunnel, NoTunnel included
	kindWhole  = maxTunnels
	numKinds   = 2 * maxTunnels // of rules
	kindHost   = numKinds
)

// tunnels are those that the program can parse. A new one is listed here, and
// its parser sets frameTunnel; see builder.gre.
var tunnels = []flow.Tunnel{flow.GRE, flow.ERSPAN, flow.VXLAN, flow.Geneve}

func kindOf(r flow.Rule) uint8 {
	if r.Everything {
		return uint8(r.Tunnel) + kindWhole
	}
	return uint8(r.Tunnel)
}

// A key is an entry of the trie. Fields outside its mask are zero, and only
// src is matched by prefix. A kindHost entry is a destination that frames may
// have, with its Ethernet address in place of port, vlan and tunnelKey.
type key struct {
	bits      uint32 // of what follows
	kind      uint8
	mask      mask
	outerPort uint16 // of a tunnel over UDP
	port      uint16
	vlan      uint16
	tunnelKey uint32
	dst, src  [16]byte // IPv4 takes the first four
}

const (
	keySize       = 48
	bitsBeforeSrc = (keySize - 4 - 16) * 8
)

// The value of a kindHost entry.
const (
	hostLocal     = 1 << iota // rules that name no destination apply
	hostHasSocket             // a frame that is passed reaches the kernel's sockets
	hostNamed                 // neither need hold: a rule names it
	hostTagged                // its frames should have a VLAN tag
)

// settings is the one value of an array that both sides have mapped.
type settings struct {
	mac         uint64
	promiscuous uint32
	_           uint32
	stampKey    uint64           // 0 for no stamps
	masks       [numKinds]uint32 // those in use, by kind
}

// Offsets in settings.
const (
	settingsMAC         = 0
	settingsPromiscuous = 8
	settingsStampKey    = 16
	settingsMasks       = 24
	settingsSize        = settingsMasks + 4*numKinds
)

// arrays is the rows of a second array that both sides have mapped. Addresses are
// as a little-endian load reads them; 0 for none.
type arrays struct {
	ports        [1 << 16]portRow // by byte-swapped port
	fingerprints [1 << 16]wordRow
	local        [256]wordRow       // IPv4 addresses, by last byte
	sourceMasks  [256][rowSize]byte // by form
}

type portRow struct {
	dst          uint32 // of an IPv4 rule with no source, or anyLocal
	form4, form6 uint32
	tunnel       uint32 // the one that a rule names here
}

type wordRow struct {
	word uint32
	_    [rowSize - 4]byte
}

const anyLocal = 1<<32 - 1

// The first row of each of the arrays.
const (
	portRows        = 0
	fingerprintRows = portRows + 1<<16
	localRows       = fingerprintRows + 1<<16
	sourceMaskRows  = localRows + 256
	numRows         = sourceMaskRows + 256

	rowSize = 16
)

// Offsets in a portRow.
const dstAt, form4At, form6At, tunnelAt = 0, 4, 8, 12

// Offsets of the fields in a key's first two words.
const (
	kindAt, maskAt, outerPortAt = 4, 5, 6
	portAt, vlanAt, tunnelKeyAt = 0, 2, 4
)

// The program's stack: the header last read, a key, and facts about the frame.
const (
	header = -40

	keyHead   = header - keySize // bits to mask
	keyFields = keyHead + 8      // port to tunnelKey
	keyDst    = keyHead + 16
	keySrc    = keyHead + 32

	frameDst       = keyHead - 16
	frameV6        = frameDst - 8
	frameMAC       = frameV6 - 8
	frameKey       = frameMAC - 8
	frameMasks     = frameKey - 8 // those that it could match
	framePort      = frameMasks - 8
	frameVLAN      = framePort - 8
	frameTunnel    = frameVLAN - 8
	frameCarried   = frameTunnel - 8 // the type of what its tunnel carries
	frameOuterPort = frameCarried - 8
	stackEnd       = frameOuterPort
)
