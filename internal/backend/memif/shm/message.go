// Package shm speaks memif 2.0, the shared-memory protocol of VPP and DPDK.
//
// A client connects to a server's Unix socket, and hands it memory that holds rings
// and buffers. Layouts follow DPDK's drivers/net/memif/memif.h. The Go library,
// gomemif, keeps its messages private and copies every packet, so it does not fit.
package shm

import (
	"encoding/binary"
	"fmt"
)

var le = binary.LittleEndian

const (
	version     = 2 << 8
	messageSize = 128
)

// Name is what millrace calls itself to a peer.
const Name = "millrace"

type messageType uint16

const (
	typeAck messageType = iota + 1
	typeHello
	typeInit
	typeAddRegion
	typeAddRing
	typeConnect
	typeConnected
	typeDisconnect
)

// A body is what follows a message's type. Its fields are packed, in their order.
type body interface{ messageType() messageType }

type (
	ack   struct{}
	hello struct {
		Name                   [32]byte
		MinVersion, MaxVersion uint16
		// These are the highest indexes.
		MaxRegion, MaxToClient, MaxToServer uint16
		MaxLog2Size                         uint8
	}
	initialize struct {
		Version uint16
		ID      uint32
		Mode    uint8 // 0 for Ethernet
		Secret  [24]byte
		Name    [32]byte
	}
	addRegion struct {
		Index uint16
		Size  uint64
	}
	addRing struct {
		Flags, Index, Region uint16
		Offset               uint32
		Log2Size             uint8
		PrivateHeaderSize    uint16
	}
	connect    struct{ Interface [32]byte }
	connected  struct{ Interface [32]byte }
	disconnect struct {
		Code   uint32
		Reason [96]byte
	}
)

const flagToServer = 1 // in addRing

func (*ack) messageType() messageType        { return typeAck }
func (*hello) messageType() messageType      { return typeHello }
func (*initialize) messageType() messageType { return typeInit }
func (*addRegion) messageType() messageType  { return typeAddRegion }
func (*addRing) messageType() messageType    { return typeAddRing }
func (*connect) messageType() messageType    { return typeConnect }
func (*connected) messageType() messageType  { return typeConnected }
func (*disconnect) messageType() messageType { return typeDisconnect }

func encode(b body) []byte {
	message := make([]byte, messageSize)
	le.PutUint16(message, uint16(b.messageType()))
	_, _ = binary.Encode(message[2:], le, b) // every body fits
	return message
}

func decode(message []byte) (body, error) {
	if len(message) != messageSize {
		return nil, fmt.Errorf("a message has %d bytes rather than %d, so the peer does not speak memif", len(message), messageSize)
	}
	for _, b := range []body{new(ack), new(hello), new(initialize), new(addRegion), new(addRing), new(connect), new(connected), new(disconnect)} {
		if b.messageType() == messageType(le.Uint16(message)) {
			_, err := binary.Decode(message[2:], le, b)
			return b, err
		}
	}
	return nil, fmt.Errorf("a message has the unknown type %d", le.Uint16(message))
}

func ownName() (field [32]byte) {
	copy(field[:], Name)
	return field
}
