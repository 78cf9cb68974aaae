package uverbs

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/backend/mlx5/sys"
	"github.com/millrace-io/millrace/internal/hw/mem"
)

// A Handle names one of a context's objects. Zero is a valid one.
type Handle uint32

// Caps is what a device and its kernel driver can do.
type Caps struct {
	Firmware    string
	Part        uint32 // the PCI device ID
	Ethernet    bool
	DynamicUAR  bool
	CQEVersion1 bool
	Toeplitz    bool // over addresses and UDP ports of both families
	GRE         bool
	VXLAN       bool
	Geneve      bool
	Checksums   bool
	MultiPacket bool // enhanced multi-packet sends
	Clock       bool
	Compression bool // of completions
	Striding    bool // with LogStride and LogStrides
	EndPadding  bool // it can write a packet's last 64-byte cache line whole
	DEVX        bool // this context may send firmware commands

	// MinInline is how many leading bytes of a frame must be copied into its
	// send entry.
	MinInline int

	MaxSendEntry                               int // in bytes
	MaxSendBlocks, MaxReceive, MaxCQ, MaxTable int
	CompletionVectors                          int
}

// A Context is an open port of a device. Its methods are safe for concurrent use.
type Context struct {
	Caps
	// AsyncFD yields one Event a read. The caller must close it.
	AsyncFD int

	kernel    sys.Kernel
	fd        int
	port      uint8
	timerAt   int // in its page, or -1
	cacheLine int
}

// Open opens a device node, which must have deviceNumber unless that is 0. It
// does without DEVX if that is asked for and refused.
func Open(k sys.Kernel, path string, deviceNumber uint64, port uint8, devx bool) (*Context, error) {
	fd, found, err := k.Open(path)
	if err != nil {
		return nil, &Error{Op: "opening " + path, Subject: DeviceNode, Err: err}
	}
	c := &Context{kernel: k, fd: fd, port: port, AsyncFD: -1, timerAt: -1}
	if deviceNumber != 0 && found != deviceNumber {
		err = fmt.Errorf("%s is device %d:%d, but the kernel says %d:%d; pass the host's /dev/infiniband through unchanged",
			path, unix.Major(found), unix.Minor(found), unix.Major(deviceNumber), unix.Minor(deviceNumber))
	} else if err = c.getContext(devx); err == nil {
		err = c.query()
	}
	if err != nil {
		if c.AsyncFD >= 0 {
			unix.Close(c.AsyncFD)
		}
		return nil, errors.Join(err, c.Close())
	}
	return c, nil
}

// Close closes the device. Its objects, flow rules included, live on for as
// long as any mapping of it does.
func (c *Context) Close() error { return c.kernel.Close(c.fd) }

func (c *Context) getContext(devx bool) error {
	var resp getContextResp
	var m mlx5ContextResp
	req := mlx5Context{totalNumBfregs: 16, numLowLatencyBfregs: 4, maxCQEVersion: 1, libCaps: libCap4KUAR | libCapDynamicUAR}
	if devx {
		req.flags = contextDEVX
	}
	if err := c.invoke("creating a context", command{cmdGetContext, raw(&getContext{}), raw(&resp), raw(&req), raw(&m)}); err != nil {
		if devx {
			return c.getContext(false)
		}
		return err
	}
	c.AsyncFD = int(resp.asyncFD)
	const upToUARFields = 64
	if err := checkResponse("a context", m.responseLength, upToUARFields); err != nil {
		return err
	}
	c.cacheLine = int(m.cacheLineSize)
	if m.compMask&hasTimer != 0 && m.hcaCoreClockOffset+8 <= uint64(os.Getpagesize()) {
		c.timerAt = int(m.hcaCoreClockOffset)
	}
	c.Caps = Caps{
		DynamicUAR: m.totBfregs == 0, CQEVersion1: m.cqeVersion == 1, Clock: m.clockInfoVersions&clockVersion1 != 0,
		MaxSendEntry: int(m.maxSQDescSz), MaxSendBlocks: int(m.maxSendWqebb), MaxReceive: int(m.maxRecvWR),
		DEVX: devx, CompletionVectors: int(resp.numCompVectors),
	}
	switch m.ethMinInline {
	case inlineNone:
	case inlineIP:
		c.MinInline = 58
	case inlineTCPUDP:
		c.MinInline = 78
	case inlineL2:
		fallthrough
	default: // a kernel that does not say is taken to need L2, as in rdma-core
		c.MinInline = 18
	}
	return nil
}

func (c *Context) query() error {
	var resp queryDeviceResp
	var m struct {
		mlx5QueryDeviceResp
		// mlx5_ib_query_device skips the fields that the buffer cannot hold,
		// and Linux 6.12 has one more than 6.1.
		_ uint64
	}
	if err := c.invoke("querying the device", command{extended | cmdQueryDevice, raw(&queryDevice{}), raw(&resp), nil, raw(&m)}); err != nil {
		return err
	}
	const fields = HashIPv4 | HashIPv6 | HashUDP
	c.Firmware = fmt.Sprintf("%d.%d.%04d", uint16(resp.firmware>>32), uint16(resp.firmware>>16), uint16(resp.firmware))
	c.Part, c.MaxCQ, c.MaxTable = resp.part, int(resp.maxCQE)+1, int(resp.maxTableSize)
	c.Toeplitz = m.hashFunctions&hashToeplitz != 0 && m.hashFields&fields == fields
	c.GRE = m.tunnelOffloadsCaps&offloadsGRE != 0
	c.VXLAN = m.tunnelOffloadsCaps&offloadsVXLAN != 0
	c.Geneve = m.tunnelOffloadsCaps&offloadsGeneve != 0
	// With longer lines, the padding could reach into the next frame.
	c.EndPadding = resp.deviceCapFlagsEx>>32&offersEndPadding != 0 && c.cacheLine == 64
	c.Checksums = resp.rawPacketCaps&rawPacketChecksum != 0
	c.MultiPacket = m.multiPacket&supportsEMPW != 0 && c.MinInline == 0
	c.Compression = m.maxCompressed > 0 && m.miniFormats&miniHasSum != 0
	c.Striding = m.stridingQPTypes&(1<<qpRawPacket) != 0 && m.minLogStride <= LogStride && LogStride <= m.maxLogStride &&
		m.minLogStrides <= LogStrides && LogStrides <= m.maxLogStrides

	var port queryPortResp
	err := c.invoke("querying the port", command{number: cmdQueryPort, in: raw(&queryPort{portNum: c.port}), out: raw(&port)})
	c.Ethernet = port.linkLayer == linkLayerEthernet
	return err
}

// AllocPD makes a protection domain.
func (c *Context) AllocPD() (Handle, error) {
	var resp allocPDResp
	err := c.invoke("allocating a protection domain", command{cmdAllocPD, raw(&allocPD{}), raw(&resp), nil, raw(&mlx5AllocPDResp{})})
	return Handle(resp.pdHandle), err
}

// DeallocPD undoes AllocPD.
func (c *Context) DeallocPD(pd Handle) error {
	return c.invoke("freeing the protection domain", command{number: cmdDeallocPD, in: raw(&deallocPD{uint32(pd)})})
}

// Register pins memory for the card, which then knows it by the same addresses.
// The kernel ignores relaxed where the card lacks relaxed ordering.
func (c *Context) Register(pd Handle, memory []byte, relaxed bool) (mr Handle, lkey uint32, err error) {
	start := uint64(mem.Addr(memory))
	req := regMR{start: start, length: uint64(len(memory)), hcaVA: start, pdHandle: uint32(pd), accessFlags: accessLocalWrite}
	if relaxed {
		req.accessFlags |= accessRelaxedOrdering
	}
	var resp regMRResp
	err = c.invoke("registering packet memory", command{number: cmdRegMR, in: raw(&req), out: raw(&resp)})
	return Handle(resp.mrHandle), resp.lkey, err
}

// Deregister undoes Register.
func (c *Context) Deregister(mr Handle) error {
	return c.invoke("deregistering packet memory", command{number: cmdDeregMR, in: raw(&deregMR{uint32(mr)})})
}
