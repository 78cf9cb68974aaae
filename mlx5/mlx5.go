// Package mlx5 lists the NVIDIA ConnectX ports that millrace can drive, and
// holds the options of its driver.
package mlx5

// Options switch the card's optional features. The zero value is the default.
// A feature that the card or the kernel lacks is left off; engine.Info says
// which are on.
type Options struct {
	// NoMultiPacket sends each frame in a work queue entry of its own.
	NoMultiPacket bool
	// NoChecksumOffload computes the checksums of sent packets in software.
	NoChecksumOffload bool
	// NoRelaxedOrdering keeps the card's PCIe writes to packet memory in order.
	NoRelaxedOrdering bool
	// NoDEVX counts full rings on the port's shared counter, rather than on one
	// for each tile.
	NoDEVX bool
	// NoVector reads and writes the card's queues without vector instructions.
	NoVector bool

	// InlineSend copies frames of up to 220 bytes into their send entries. That
	// costs CPU time and saves the card a read for each, which helps once many
	// tiles reach its limit. So from four tiles it is on anyway, except on BlueField-3.
	InlineSend bool
	// CQECompression lets the card shrink its completions when PCIe is busy.
	// Packets then get the host's time rather than the card's.
	CQECompression bool
	// StridingRQ packs received packets into large buffers, which saves the card
	// a descriptor read for each. Keeping a packet then copies it.
	StridingRQ bool

	// NoFlowCounters keeps the card from counting the packets that meet each rule.
	NoFlowCounters bool
	// NoInlineSend turns InlineSend off, whatever the number of tiles.
	NoInlineSend bool
	// NoEndPadding has the card write only a packet's own bytes, rather than all
	// of its last cache line.
	NoEndPadding bool
	// RawClock gives packets the time of the card's own clock, which is TAI under
	// ptp4l and otherwise drifts. By default that is converted to the host's.
	RawClock bool
	// ReceiveQueues is the number for each tile, up to 8; 0 means 1. Each has a
	// ring of the full size. More help if one queue limits the card.
	ReceiveQueues int
}

// A Device is one port of a ConnectX card.
type Device struct {
	Name      string // such as "mlx5_0"
	Port      int    // from 1
	Interface string // the port's own network interface
	NUMANode  int    // -1 if unknown

	// Err says why the driver cannot use the port, and the fix. The fields
	// after it are set only as far as the card could be asked.
	Err error

	Firmware        string
	GREOffload      bool // it steers and hashes by the headers inside GRE
	ChecksumOffload bool
	MultiPacket     bool // it takes many frames in one send entry
	Timestamps      bool
}

// Devices lists the ConnectX ports in the caller's network namespace. It needs
// no privilege. Asking can make the kernel load its RDMA core modules. On
// other systems than Linux it gives [errors.ErrUnsupported].
func Devices() ([]Device, error) { return hostDevices() }
