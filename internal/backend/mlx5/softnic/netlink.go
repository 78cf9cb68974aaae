package softnic

import (
	"errors"
	"fmt"
	"slices"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/host"
)

// From rdma/rdma_netlink.h; the behaviour is that of core/nldev.c.
const (
	nldev        = 5 << 10
	nlGet        = nldev | 1
	nlPortGet    = nldev | 5
	nlGetChardev = nldev | 15
	nlStatSet    = nldev | 16
	nlStatGet    = nldev | 17
	nlStatDel    = nldev | 18

	nlaPad, nlaDevIndex, nlaDevName, nlaPortIndex         = 0, 1, 2, 3
	nlaResQP, nlaLocalQPN, nlaNetdevIndex, nlaNetdevName  = 19, 21, 50, 51
	nlaChardevType, nlaChardevName, nlaChardevABI         = 69, 70, 71
	nlaChardev, nlaDriverID, nlaStatMode, nlaStatResource = 72, 73, 74, 75
	nlaSets, nlaSet, nlaSetID                             = 77, 78, 79
	nlaCounters, nlaCounter, nlaName, nlaValue            = 80, 81, 82, 83

	counterModeManual = 2
)

type socket struct {
	*Card
	closed bool
}

// DialRDMA implements [sys.Kernel].
func (c *Card) DialRDMA() (host.Netlink, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.enter(DialNetlink); err != nil {
		return nil, err
	}
	if c.cfg.NoNetlink {
		return nil, unix.EPROTONOSUPPORT
	}
	c.sockets++
	return &socket{Card: c}, nil
}

func (s *socket) Close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return s.answer("close", refuse(unix.EBADF, "the netlink socket is closed"))
	}
	s.closed = true
	s.sockets--
	return nil
}

func (s *socket) Execute(m netlink.Message) ([]netlink.Message, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	call := NetlinkDevices
	if m.Header.Type >= nlStatSet {
		call = NetlinkStats
	}
	e := netlink.NewAttributeEncoder()
	err := s.enter(call)
	if err == nil {
		err = s.answer(Call(fmt.Sprintf("netlink %#x", uint16(m.Header.Type))), s.serve(m, e))
	}
	if err != nil {
		return nil, &netlink.OpError{Op: "receive", Err: err}
	}
	data, err := e.Encode()
	if len(data) == 0 {
		return nil, err
	}
	return []netlink.Message{{Header: netlink.Header{Type: m.Header.Type}, Data: data}}, nil
}

// A query is the attributes of a request.
type query struct {
	numbers map[uint16]uint32
	chardev string
}

func (q query) is(attr uint16, want uint32) bool {
	got, ok := q.numbers[attr]
	return ok && got == want
}

func parseQuery(data []byte) (query, error) {
	q := query{numbers: map[uint16]uint32{}}
	d, err := netlink.NewAttributeDecoder(data)
	if err != nil {
		return q, err
	}
	for d.Next() {
		if d.Type() == nlaChardevType {
			if !slices.Contains(d.Bytes(), 0) {
				return q, errors.New("a string lacks its final zero")
			}
			q.chardev = d.String()
		} else {
			q.numbers[d.Type()] = d.Uint32()
		}
	}
	return q, d.Err()
}

func (s *socket) serve(m netlink.Message, e *netlink.AttributeEncoder) error {
	q, err := parseQuery(m.Data)
	kind, dump := m.Header.Type, m.Header.Flags&netlink.Dump != 0
	_, hasDevice := q.numbers[nlaDevIndex]
	_, hasPort := q.numbers[nlaPortIndex]
	switch {
	case s.closed:
		return refuse(unix.EBADF, "the socket is closed")
	case err != nil:
		return refuse(unix.EINVAL, "%v", err)
	case m.Header.Flags&(netlink.Request|netlink.Acknowledge) != netlink.Request:
		return refuse(unix.EINVAL, "flags %v would leave no reply, or a stray one", m.Header.Flags)
	case kind == nlGet && dump:
		if !s.removed {
			s.putDevice(e)
		}
		return nil
	case kind == nlGetChardev && !dump && q.chardev != "" && (q.chardev != "uverbs" || !hasDevice):
		return refuse(unix.EOPNOTSUPP, "no such character device")
	case !hasDevice:
		return refuse(unix.EINVAL, "no device index")
	case s.removed || !q.is(nlaDevIndex, s.deviceIndex):
		return unix.EINVAL
	case kind == nlGetChardev && !dump && !hasPort && q.chardev == "uverbs":
		e.Uint32(nlaDriverID, driverID)
		e.Uint64(nlaChardev, unix.Mkdev(nodeMajor, nodeMinor))
		e.Uint64(nlaChardevABI, providerABI)
		e.String(nlaChardevName, nodeName)
		return nil
	case kind == nlPortGet && (dump || q.is(nlaPortIndex, portNumber)):
		s.putDevice(e)
		e.Uint32(nlaPortIndex, portNumber)
		e.Uint32(nlaNetdevIndex, uint32(s.cfg.LinkIndex))
		e.String(nlaNetdevName, s.name)
		return nil
	case kind >= nlStatSet && kind <= nlStatDel && (q.is(nlaPortIndex, portNumber) || dump && !hasPort):
		s.putDevice(e)
		return s.serveStats(kind, dump, q, e)
	}
	return refuse(unix.EINVAL, "unknown request, or wrong attributes")
}

func (c *Card) putDevice(e *netlink.AttributeEncoder) {
	e.Uint32(nlaDevIndex, c.deviceIndex)
	e.String(nlaDevName, deviceName)
}

func (c *Card) serveStats(kind netlink.HeaderType, dump bool, q query, e *netlink.AttributeEncoder) error {
	_, hasResource := q.numbers[nlaStatResource]
	switch {
	case kind == nlStatGet && !dump && !hasResource:
		putCounters(e, c.outOfBuffer)
		return nil
	case !q.is(nlaStatResource, nlaResQP) || dump != (kind == nlStatGet):
		return refuse(unix.EINVAL, "wrong resource or dump flag")
	case kind == nlStatGet:
		e.Nested(nlaSets, c.putBoundSets)
		return nil
	case c.cfg.NoNetRaw:
		return refuse(unix.EPERM, "needs CAP_NET_ADMIN")
	}
	_, hasQP := q.numbers[nlaLocalQPN]
	if _, hasSet := q.numbers[nlaSetID]; !hasQP || kind == nlStatDel && !hasSet {
		return refuse(unix.EINVAL, "no queue pair or counter set is named")
	}
	i := slices.IndexFunc(c.sendQueues, func(sq *sendQueue) bool { return q.is(nlaLocalQPN, sq.number) })
	if i < 0 {
		return refuse(unix.ENOENT, "no such queue pair")
	}
	sq := c.sendQueues[i]
	switch {
	case kind == nlStatSet && sq.counterSet != 0:
		return refuse(unix.ENOMEM, "the queue pair has a counter set already") // alloc_and_bind hides the cause
	case kind == nlStatSet && q.is(nlaStatMode, counterModeManual):
		sq.counterSet = c.nextNumber()
		e.Uint32(nlaSetID, sq.counterSet)
	case kind == nlStatDel && sq.counterSet != 0 && q.is(nlaSetID, sq.counterSet):
		e.Uint32(nlaSetID, sq.counterSet)
		sq.counterSet = 0
	default:
		return refuse(unix.EINVAL, "wrong mode or counter set")
	}
	e.Uint32(nlaLocalQPN, sq.number)
	return nil
}

// putBoundSets shows no drops: work queues count in the port's default set.
func (c *Card) putBoundSets(e *netlink.AttributeEncoder) error {
	for _, sq := range c.sendQueues {
		if sq.counterSet != 0 {
			e.Nested(nlaSet, func(e *netlink.AttributeEncoder) error {
				e.Uint32(nlaPortIndex, portNumber)
				e.Uint32(nlaSetID, sq.counterSet)
				e.Uint32(nlaStatMode, counterModeManual)
				putCounters(e, 0)
				return nil
			})
		}
	}
	return nil
}

func putCounters(e *netlink.AttributeEncoder, outOfBuffer uint32) {
	e.Nested(nlaCounters, func(e *netlink.AttributeEncoder) error {
		put := func(name string, value uint32) {
			e.Nested(nlaCounter, func(e *netlink.AttributeEncoder) error {
				e.String(nlaName, name)
				e.Bytes(nlaPad, nil)
				e.Uint64(nlaValue, uint64(value))
				return nil
			})
		}
		put("rx_write_requests", 0)
		put("out_of_buffer", outOfBuffer)
		put("out_of_sequence", 0)
		return nil
	})
}
