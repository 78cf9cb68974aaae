package filter

import "github.com/millrace-io/millrace/flow"

// A mask is the set of fields that a rule names, other than its source.
type mask uint8

const (
	byVLAN mask = 1 << iota
	byKey
	byPort
	byDst

	numMasks = 1 << iota
)

// A maskSet has a bit for each mask.
type maskSet uint32

const allMasks maskSet = 1<<numMasks - 1

func masksWith(field mask) (set maskSet) {
	for s := range mask(numMasks) {
		if s&field != 0 {
			set |= 1 << s
		}
	}
	return set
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
var tunnels = []flow.Tunnel{flow.GRE, flow.ERSPAN}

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
	v6        uint8
	mask      mask
	_         uint8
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
)

// settings is the one value of an array that both sides have mapped.
type settings struct {
	mac         uint64
	promiscuous uint32
	_           uint32
	masks       [numKinds]uint32 // those in use, by kind

	// The quick path's addresses, as a little-endian load reads them; 0 for
	// none. It takes nothing that the trie would not.
	local [256]uint32     // by last byte
	ports [1 << 16]uint32 // by byte-swapped port: a destination, or anyLocal
}

const anyLocal = 1<<32 - 1

// Offsets in settings.
const (
	settingsMAC         = 0
	settingsPromiscuous = 8
	settingsMasks       = 16
	settingsLocal       = settingsMasks + 4*numKinds
	settingsPorts       = settingsLocal + 4*256
	settingsSize        = settingsPorts + 4<<16
)

// Offsets of the fields in a key's first two words.
const (
	kindAt, v6At, maskAt        = 4, 5, 6
	portAt, vlanAt, tunnelKeyAt = 0, 2, 4
)

// The program's stack: the header last read, a key, and facts about the frame.
const (
	header = -40

	keyHead   = header - keySize // bits to mask
	keyFields = keyHead + 8      // port to tunnelKey
	keyDst    = keyHead + 16
	keySrc    = keyHead + 32

	frameDst     = keyHead - 16
	frameV6      = frameDst - 8
	frameMAC     = frameV6 - 8
	frameKey     = frameMAC - 8
	frameMasks   = frameKey - 8 // those that it could match
	framePort    = frameMasks - 8
	frameVLAN    = framePort - 8
	frameTunnel  = frameVLAN - 8
	frameCarried = frameTunnel - 8 // the type of what its tunnel carries
	stackEnd     = frameCarried
)
