// Package rss holds the Toeplitz hash with which a card spreads packets over
// tiles, so that a program can choose the key and predict the spread.
package rss

import (
	"crypto/rand"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"net/netip"
	"strings"
)

// A Key is a Toeplitz key. Its text form is 80 hexadecimal digits.
type Key [40]byte

// RandomKey returns a key that senders cannot guess, so that they cannot aim
// all their traffic at one tile.
func RandomKey() Key {
	var k Key
	rand.Read(k[:])
	return k
}

// Hash returns the hash of a datagram's addresses and ports. With both ports 0
// it is the hash of the addresses alone.
func (k *Key) Hash(src, dst netip.AddrPort) uint32 {
	input := append(src.Addr().AsSlice(), dst.Addr().AsSlice()...)
	input = binary.BigEndian.AppendUint16(input, src.Port())
	input = binary.BigEndian.AppendUint16(input, dst.Port())
	var hash uint32
	for i, b := range input {
		window := uint64(binary.BigEndian.Uint32(k[i:]))<<8 | uint64(k[i+4])
		for shift := 8; b != 0; shift, b = shift-1, b<<1 {
			if b&0x80 != 0 {
				hash ^= uint32(window >> shift)
			}
		}
	}
	return hash
}

// MarshalText implements [encoding.TextMarshaler].
func (k Key) MarshalText() ([]byte, error) { return hex.AppendEncode(nil, k[:]), nil }

// UnmarshalText implements [encoding.TextUnmarshaler]. It also takes colons
// between the bytes, as ethtool -x prints them.
func (k *Key) UnmarshalText(text []byte) error {
	b, err := hex.DecodeString(strings.ReplaceAll(strings.TrimSpace(string(text)), ":", ""))
	if err != nil || len(b) != len(k) {
		return fmt.Errorf("an RSS key is %d bytes in hexadecimal, with or without colons", len(k))
	}
	copy(k[:], b)
	return nil
}

// A Table is an indirection table: it gives the tile for each value of a
// hash's low bits.
type Table []int

// NewTable deals size entries out to the tiles in turn. Size must be a power
// of two, and should be many times the tile count: three tiles in four entries
// would split the traffic 50/25/25. An engine's has 2048 entries, or fewer if the
// card demands it, and its log gives the number.
func NewTable(tiles, size int) (Table, error) {
	if tiles < 1 || size < tiles || size&(size-1) != 0 {
		return nil, fmt.Errorf("an indirection table of %d entries cannot serve %d tiles", size, tiles)
	}
	t := make(Table, size)
	for i := range t {
		t[i] = i % tiles
	}
	return t, nil
}

// Tile returns the tile that gets packets with the given hash.
func (t Table) Tile(hash uint32) int { return t[hash&uint32(len(t)-1)] }
