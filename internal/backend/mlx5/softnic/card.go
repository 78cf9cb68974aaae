// Package softnic is a Linux kernel and a ConnectX card in one process. It
// stands behind [sys.Kernel], so the mlx5 driver runs on it unchanged, with no
// hardware and no privilege.
//
// It follows the kernel's source rather than the driver, and shares no layout,
// parser or checksum with it. It is strict: what a kernel or a card could refuse
// gets an errno or an error completion, and is recorded as a fault.
//
// One lock guards everything. Callbacks run without it, so they may call the card.
package softnic

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

// Config describes a card and its host. The zero value is a card with every
// feature but DEVX, under a kernel that allows everything.
type Config struct {
	// MTU is 1500 by default. A longer frame still arrives, as after the MTU
	// was raised; if it exceeds its buffer it gets a length error.
	MTU int
	// MAC, Addrs and LinkIndex default to 02:00:00:00:00:02, 198.18.0.2/24 and
	// fd00::2/64, and 2. Cards that serve one engine each need their own.
	MAC       [6]byte
	Addrs     []netip.Prefix
	LinkIndex int

	// Part is the PCI device ID; that of a ConnectX-6 Dx by default.
	Part uint32
	// NUMANode, if not 0, is the card's on a host that has several.
	NUMANode int

	InlineL2     bool // sends must carry their Ethernet header in the entry
	NoGRE        bool // it parses no tunnel
	NoUDPTunnels bool // it parses GRE, but neither VXLAN nor Geneve
	NoMatchers   bool // rules can be given only as specifications
	// FirstFragments has the parser find the UDP header in a first fragment, as
	// cards from ConnectX-8 on do.
	FirstFragments bool
	NoRoCE         bool // the port has no GIDs
	NoNetlink      bool
	NoMultiPacket  bool
	NoClock        bool
	NoChecksums    bool
	NoCompression  bool
	NoStriding     bool
	NoLoopback     bool // the port never loops a frame back, whatever is asked
	NoNetRaw       bool // the process lacks CAP_NET_RAW and CAP_NET_ADMIN
	// DEVX offers contexts that may send firmware commands, as older cards do not.
	DEVX bool
	// CounterSets is the most that DEVX can make; 0 is the card's 254.
	CounterSets int
	// BlockSizes are the sizes of compressed blocks, in turn. Completions wait
	// until their block is full, an unlike one comes, or CloseBlocks is called.
	// Without sizes a block has up to 64, and waits for up to a millisecond.
	BlockSizes []int
	// Memlock is the most bytes that may be pinned. 0 is no limit, and a
	// negative number is a limit of 0.
	Memlock int
	// SendDelay is how long after a doorbell the card fetches the entries.
	SendDelay time.Duration

	// Transmit takes each sent frame, padded to 60 bytes, on the card's own
	// goroutine and before its completion. The frame is valid during the call.
	Transmit func(frame []byte)
	// ToKernel takes the frames that no rule took, on the goroutine that gave
	// them, or on the card's own if they were looped back.
	ToKernel func(frame []byte)
}

// Stats counts what a card has done.
type Stats struct {
	Doorbells       uint64 // send doorbells noticed; quick ones can merge
	SendEntries     uint64
	SendCompletions uint64
	SentFrames      uint64
	Looped          uint64 // sent frames that entered the port's own flow tables
	InlineFrames    uint64 // sent from inside a multi-packet entry
	Compressed      uint64 // completions in blocks
	Strided         uint64 // frames put in a striding queue
	Fillers         uint64
	Wakeups         uint64 // completion events
}

// A Card is one port and the kernel above it. It is safe for concurrent use.
type Card struct {
	cfg         Config
	name        string
	wake        chan struct{}
	stop, done  chan struct{}
	clockOffset atomic.Int64

	mu      sync.Mutex
	closed  bool
	stats   Stats
	faults  []string
	omitted int // faults beyond maxFaults
	injection

	carrier  bool
	addrs    []netip.Prefix
	watchers []*watcher

	discards, pauseSent, pauseReceived uint64

	deviceIndex uint32
	removed     bool
	outOfBuffer uint32
	counterSets [counterSetIDs]*counterSet
	lastNumber  uint32 // of queues, keys, pages and counter sets
	lastFD      int
	sockets     int
	files       map[int]*context
	contexts    []*context
	pipes       []*eventPipe
	mappings    []*mapping
	pinned      int
	loopUsers   int // RSS queue pairs with a self-loopback flag
	keys        map[uint32]*region
	flows       flowTable
	sendQueues  []*sendQueue
}

const maxFaults = 100

var cards atomic.Int64

// New makes a card. An engine gets it through seam.Plug.
func New(cfg Config) *Card {
	cfg.MTU = cmp.Or(cfg.MTU, 1500)
	cfg.MAC = cmp.Or(cfg.MAC, [6]byte{2, 0, 0, 0, 0, 2})
	cfg.Part = cmp.Or(cfg.Part, partID)
	cfg.LinkIndex = cmp.Or(cfg.LinkIndex, 2)
	if cfg.Addrs == nil {
		cfg.Addrs = []netip.Prefix{netip.MustParsePrefix("198.18.0.2/24"), netip.MustParsePrefix("fd00::2/64")}
	}
	c := &Card{
		cfg: cfg, name: fmt.Sprintf("softnic/%d", cards.Add(1)-1),
		wake: make(chan struct{}, 1), stop: make(chan struct{}), done: make(chan struct{}),
		carrier: true, addrs: slices.Clone(cfg.Addrs), flows: flowTable{entries: map[entryID]*flowEntry{}},
		lastNumber: 0x100, lastFD: 1 << 24, files: map[int]*context{}, keys: map[uint32]*region{},
	}
	go c.watchDoorbells()
	return c
}

// Interface returns the name of the card's network interface.
func (c *Card) Interface() string { return c.name }

// Stats returns the counts so far.
func (c *Card) Stats() Stats {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.stats
}

// Faults returns what a kernel or a card would have refused or punished.
// Injected failures are not among them.
func (c *Card) Faults() []string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.faults)
}

// TakeFaults returns the faults and forgets them, for a test that expects some.
func (c *Card) TakeFaults() []string {
	c.mu.Lock()
	defer c.mu.Unlock()
	faults := c.faults
	c.faults, c.omitted = nil, 0
	return faults
}

func (c *Card) fault(format string, args ...any) {
	if len(c.faults) < maxFaults {
		c.faults = append(c.faults, fmt.Sprintf(format, args...))
	} else {
		c.omitted++
	}
}

func (c *Card) nextNumber() uint32 {
	c.lastNumber++
	return c.lastNumber
}

// Close unregisters and stops the card. Its error lists the faults, and all
// that is still open or mapped. Such memory stays mapped, as it may be in use.
func (c *Card) Close() error {
	c.mu.Lock()
	again := c.closed
	c.closed = true
	c.mu.Unlock()
	if again {
		return nil
	}
	close(c.stop)
	<-c.done

	c.mu.Lock()
	defer c.mu.Unlock()
	problems := slices.Clone(c.faults)
	if c.omitted > 0 {
		problems = append(problems, fmt.Sprintf("%d more faults", c.omitted))
	}
	problems = append(problems, c.leaks()...)
	c.remove()
	if len(problems) == 0 {
		return nil
	}
	return errors.New(c.name + ": " + strings.Join(problems, "; "))
}

func (c *Card) leaks() (leaks []string) {
	note := func(n int, what string) {
		if n > 0 {
			leaks = append(leaks, fmt.Sprintf("leaked %s: %d", what, n))
		}
	}
	for _, ctx := range c.contexts {
		note(len(ctx.objects), "objects ("+ctx.inventory()+")")
	}
	note(len(c.files), "device descriptors")
	note(c.openPipes(), "event descriptors")
	note(len(c.mappings), "mappings")
	note(c.sockets, "netlink sockets")
	note(len(c.watchers), "link watchers")
	return leaks
}
