package uverbs

import (
	"errors"
	"fmt"
	"math/bits"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/rss"
)

// NoChannel stands for no completion channel; 0 would be a descriptor.
const NoChannel = -1

// An entry of a striding receive queue has 512 strides of 256 bytes.
const (
	LogStride  = 8
	LogStrides = 9
)

// A Ring describes the memory of a queue.
type Ring struct {
	Entries uintptr // page-aligned
	Size    int     // in entries; a power of two
	Record  uintptr // the doorbell record
	EventID uint64  // the Element of the queue's events
	// EndPadding lets a receive queue write to the end of a packet's last cache line.
	EndPadding bool
}

// A Queue is a completion queue, work queue or queue pair.
type Queue struct {
	Handle Handle
	Number uint32 // the card's name for it
}

// CreateChannel returns a non-blocking descriptor for completion events.
func (c *Context) CreateChannel() (fd int, err error) {
	const op = "creating a completion channel"
	var resp createChannelResp
	if err := c.invoke(op, command{number: cmdCreateChannel, in: raw(&createChannel{}), out: raw(&resp)}); err != nil {
		return NoChannel, err
	}
	if err := unix.SetNonblock(int(resp.fd), true); err != nil {
		unix.Close(int(resp.fd))
		return NoChannel, &Error{Op: op, Err: err}
	}
	return int(resp.fd), nil
}

// CreateCQ makes a completion queue of 64-byte entries.
func (c *Context) CreateCQ(r Ring, uar *UAR, channel, vector int, compress bool) (Queue, error) {
	// The kernel adds one and rounds up, so asking for Size would double the ring.
	req := createCQ{userHandle: r.EventID, cqe: uint32(r.Size - 1), compVector: uint32(vector), compChannel: int32(channel)}
	m := mlx5CreateCQ{bufAddr: uint64(r.Entries), dbAddr: uint64(r.Record), cqeSize: 64, flags: cqHasUARPage, uarPageIndex: uint16(uar.page)}
	if compress { // the format that mlx5e_build_rx_cq_param uses for both kinds of queue
		m.cqeCompEn, m.cqeCompResFormat = 1, miniHasSum
	}
	var resp createCQResp
	var mResp mlx5CreateCQResp
	if err := c.invoke("creating a completion queue", command{cmdCreateCQ, raw(&req), raw(&resp), raw(&m), raw(&mResp)}); err != nil {
		return Queue{}, err
	}
	q := Queue{Handle(resp.cqHandle), mResp.cqn}
	if resp.cqe != req.cqe {
		return Queue{}, errors.Join(fmt.Errorf("asked for a completion queue of %d entries and got %d", r.Size, resp.cqe+1), c.DestroyCQ(q))
	}
	return q, nil
}

// DestroyCQ undoes CreateCQ.
func (c *Context) DestroyCQ(q Queue) error {
	return c.invoke("destroying a completion queue",
		command{number: cmdDestroyCQ, in: raw(&destroyCQ{cqHandle: uint32(q.Handle)}), out: raw(&destroyCQResp{})})
}

// CreateWQ makes a receive queue with one data segment an entry, in WQReset.
func (c *Context) CreateWQ(r Ring, pd Handle, cq Queue, striding bool) (Queue, error) {
	req := createWQ{userHandle: r.EventID, pdHandle: uint32(pd), cqHandle: uint32(cq.Handle), maxWR: uint32(r.Size), maxSGE: 1}
	m := mlx5CreateWQ{bufAddr: uint64(r.Entries), dbAddr: uint64(r.Record), rqWQECount: uint32(r.Size), rqWQEShift: 4}
	if striding {
		m.rqWQEShift, m.compMask, m.logStride, m.logStrides = 5, wqStriding, LogStride, LogStrides
	}
	if r.EndPadding {
		req.createFlags = wqEndPadding
	}
	var resp createWQResp
	if err := c.invoke("creating a receive queue", command{extended | cmdCreateWQ, raw(&req), raw(&resp), raw(&m), raw(&mlx5CreateWQResp{})}); err != nil {
		return Queue{}, err
	}
	q := Queue{Handle(resp.wqHandle), resp.wqn}
	if err := checkResponse("a receive queue", resp.responseLength, len(raw(&resp))); err != nil {
		return Queue{}, errors.Join(err, c.DestroyWQ(q))
	}
	if resp.maxWR < req.maxWR {
		return Queue{}, errors.Join(fmt.Errorf("asked for a receive queue of %d entries and got %d", r.Size, resp.maxWR), c.DestroyWQ(q))
	}
	return q, nil
}

// ModifyWQ moves a receive queue between states.
func (c *Context) ModifyWQ(q Queue, from, to uint32) error {
	req := modifyWQ{attrMask: wqAttrState | wqAttrOldState, wqHandle: uint32(q.Handle), wqState: to, currWQState: from}
	return c.invoke("changing a receive queue's state", command{number: extended | cmdModifyWQ, in: raw(&req), driverIn: raw(&mlx5ModifyWQ{})})
}

// DestroyWQ undoes CreateWQ.
func (c *Context) DestroyWQ(q Queue) error {
	return c.invoke("destroying a receive queue",
		command{number: extended | cmdDestroyWQ, in: raw(&destroyWQ{wqHandle: uint32(q.Handle)}), out: raw(&destroyWQResp{})})
}

// CreateSendQP makes a raw-packet queue pair with no receive side. The ring's
// size counts 64-byte blocks.
func (c *Context) CreateSendQP(r Ring, pd Handle, cq Queue, uar *UAR) (Queue, error) {
	req := createQP{
		userHandle: r.EventID, pdHandle: uint32(pd), sendCQHandle: uint32(cq.Handle), recvCQHandle: uint32(cq.Handle),
		maxSendWR: uint32(r.Size), maxSendSGE: 1, qpType: qpRawPacket,
	}
	m := mlx5CreateQP{sqBufAddr: uint64(r.Entries), dbAddr: uint64(r.Record), sqWQECount: uint32(r.Size), flags: qpHasUARPage, bfregIndex: uar.page}
	return c.createQP("creating a send queue", &req, raw(&m))
}

func (c *Context) createQP(op string, req *createQP, driverIn []byte) (Queue, error) {
	var resp createQPResp
	err := c.invoke(op, command{extended | cmdCreateQP, raw(req), raw(&resp), driverIn, raw(&mlx5CreateQPResp{})})
	if err != nil {
		return Queue{}, err
	}
	q := Queue{Handle(resp.qpHandle), resp.qpn}
	if err := checkResponse("a queue pair", resp.responseLength, len(raw(&resp))); err != nil {
		return Queue{}, errors.Join(err, c.DestroyQP(q))
	}
	return q, nil
}

// StartQP takes a send queue pair from reset to ready.
func (c *Context) StartQP(q Queue) error {
	for _, req := range []modifyQP{
		{qpState: qpInit, attrMask: qpAttrState | qpAttrPort, portNum: c.port},
		{qpState: qpReadyToRecv, attrMask: qpAttrState},
		{qpState: qpReadyToSend, attrMask: qpAttrState},
	} {
		req.qpHandle = uint32(q.Handle)
		if err := c.invoke("starting a send queue", command{number: cmdModifyQP, in: raw(&req)}); err != nil {
			return err
		}
	}
	return nil
}

// ResetQP takes a send queue pair from any state to reset.
func (c *Context) ResetQP(q Queue) error {
	// The kernel tells firmware the state that it last saw, and only a query
	// refreshes that (query_raw_packet_qp_sq_state).
	query := queryQP{qpHandle: uint32(q.Handle), attrMask: qpAttrState}
	if err := c.invoke("querying a send queue", command{number: cmdQueryQP, in: raw(&query), out: raw(&queryQPResp{})}); err != nil {
		return err
	}
	req := modifyQP{qpHandle: uint32(q.Handle), qpState: qpReset, attrMask: qpAttrState}
	return c.invoke("resetting a send queue", command{number: cmdModifyQP, in: raw(&req)})
}

// DestroyQP undoes CreateSendQP or CreateRSS.
func (c *Context) DestroyQP(q Queue) error {
	return c.invoke("destroying a queue pair",
		command{number: cmdDestroyQP, in: raw(&destroyQP{qpHandle: uint32(q.Handle)}), out: raw(&destroyQPResp{})})
}

// CreateTable makes an indirection table from a power of two of receive queues,
// which may repeat.
func (c *Context) CreateTable(wqs []Handle) (Handle, error) {
	in := append(raw(&createTable{logSize: uint32(bits.TrailingZeros(uint(len(wqs))))}), mem.Cast[byte](wqs)...)
	in = append(in, make([]byte, len(in)%8)...)
	var resp createTableResp
	err := c.invoke("creating the indirection table", command{number: extended | cmdCreateTable, in: in, out: raw(&resp)})
	if err != nil {
		return 0, err
	}
	table := Handle(resp.indTblHandle)
	if err := checkResponse("an indirection table", resp.responseLength, len(raw(&resp))); err != nil {
		return 0, errors.Join(err, c.DestroyTable(table))
	}
	return table, nil
}

// DestroyTable undoes CreateTable.
func (c *Context) DestroyTable(table Handle) error {
	return c.invoke("destroying the indirection table",
		command{number: extended | cmdDestroyTable, in: raw(&destroyTable{indTblHandle: uint32(table)})})
}

// CreateRSS makes a queue pair that hashes the given Hash fields into a table.
// With loopback it also takes what this context sends to the port's own address.
func (c *Context) CreateRSS(pd, table Handle, key *rss.Key, fields uint64, loopback bool) (Queue, error) {
	m := mlx5CreateRSS{rxHashFieldsMask: fields, rxHashFunction: hashToeplitz, rxKeyLen: uint8(len(key))}
	copy(m.rxHashKey[:], key[:])
	if fields&HashInner != 0 {
		m.flags = qpTunnelOffload
	}
	if loopback {
		m.flags |= selfLoopback
	}
	req := createQP{pdHandle: uint32(pd), qpType: qpRawPacket, compMask: qpHasTable, table: uint32(table)}
	return c.createQP("creating an RSS queue pair", &req, raw(&m))
}
