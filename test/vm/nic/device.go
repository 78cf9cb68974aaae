// Package nic models a one-port Ethernet ConnectX function: its PCI registers,
// the firmware's command interface, and the queues of the data path.
package nic

import (
	"encoding/binary"
	"log"
	"sync"
	"time"

	"github.com/millrace-io/millrace/test/vm/ifc"
)

var be = binary.BigEndian

// Config chooses what kind of card the device is and connects it to the world.
type Config struct {
	MAC         [6]byte
	InlineL2    bool          // sends must carry the Ethernet header inline
	HideGRE     bool          // no parsing of tunnels, and no capability for it
	OldSteering bool          // rules cannot ask about fragments
	HideRoCE    bool          // as on a card whose owner has switched RoCE off
	DEVX        bool          // let processes send firmware commands
	TxDelay     time.Duration // from a doorbell to the fetch of its WQEs
	Trace       bool          // log every firmware command

	Header    *ifc.Header
	Log       *log.Logger
	DMA       func(addr uint64, n int) []byte // nil outside RAM
	Interrupt func(addr uint64, data uint32)
	Transmit  func(frame []byte)
}

// Device is the emulated function. One lock covers all of it.
type Device struct {
	cfg   Config
	start time.Time

	mu         sync.Mutex
	pci        pci
	bar        bar
	caps       map[uint32]*capability
	objects    map[*kind]map[uint32]*object
	lastID     map[*kind]uint32
	created    int
	port       port
	root       *flowTable
	vxlanPorts map[uint32]bool
	logged     map[string]int

	holdTime   time.Duration // how long a CQE waits for others like it
	compressed int           // CQEs of processes
	looped     int           // frames
}

// New returns a device whose cable is plugged in.
func New(cfg Config) *Device {
	d := &Device{
		cfg:        cfg,
		start:      time.Now(),
		objects:    map[*kind]map[uint32]*object{},
		lastID:     map[*kind]uint32{},
		vxlanPorts: map[uint32]bool{},
		logged:     map[string]int{},
		holdTime:   500 * time.Microsecond,
	}
	d.initPCI()
	d.initCaps()
	d.initPort()
	return d
}

// clock is the free-running counter, at 1 GHz.
func (d *Device) clock() uint64 { return uint64(time.Since(d.start)) }

// logf logs the first occurrences of each kind of message.
func (d *Device) logf(format string, args ...any) {
	const limit = 50
	d.logged[format]++
	if n := d.logged[format]; n < limit {
		d.cfg.Log.Printf(format, args...)
	} else if n == limit {
		d.cfg.Log.Printf(format+" (no more of these will be logged)", args...)
	}
}

func bit(b bool) uint32 {
	if b {
		return 1
	}
	return 0
}
