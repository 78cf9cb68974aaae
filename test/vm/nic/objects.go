package nic

import "github.com/millrace-io/millrace/test/vm/ifc"

// A kind is a class of firmware object. Kinds draw on different numbers where
// they can, so that a driver that confuses two of them is caught.
type kind struct {
	name         string
	field        string // holds the object's number in commands
	first, count uint32
}

var (
	kindUAR         = &kind{"UAR", "uar", firstUAR, barSize/pageSize - firstUAR}
	kindEQ          = &kind{"EQ", "eq_number", 0x10, 0xe0}
	kindQCounter    = &kind{"Q counter", "counter_set_id", 1, 0xff}
	kindPD          = &kind{"PD", "pd", 0x20, 1 << 16}
	kindDomain      = &kind{"transport domain", "transport_domain", 0x30, 1 << 16}
	kindQP          = &kind{"QP", "qpn", 0x100, 0xf00}
	kindSQ          = &kind{"SQ", "sqn", 0x1100, 1 << 16}
	kindRQ          = &kind{"RQ", "rqn", 0xc00000, 1 << 16}
	kindCQ          = &kind{"CQ", "cqn", 0x400, 1 << 16}
	kindMkey        = &kind{"mkey", "mkey_index", 0x1800, 1 << 16}
	kindTIS         = &kind{"TIS", "tisn", 0x500, 1 << 16}
	kindTIR         = &kind{"TIR", "tirn", 0x600, 1 << 16}
	kindRQT         = &kind{"RQT", "rqtn", 0x700, 1 << 16}
	kindFlowTable   = &kind{"flow table", "table_id", 0x800, 1 << 16}
	kindFlowGroup   = &kind{"flow group", "group_id", 0x900, 1 << 16}
	kindFlowCounter = &kind{"flow counter", "flow_counter_id", 0x20000, 1 << 16}
	kindUser        = &kind{"user context", "uid", 1, 1 << 10}
	kindUmem        = &kind{"umem", "umem_id", 0xd00, 1 << 16}
	kindXRCD        = &kind{"XRC domain", "xrcd", 0xa00, 1 << 16}
	kindXRCSRQ      = &kind{"XRC SRQ", "xrc_srqn", 0xb00, 0x100}
	kindRMP         = &kind{"RMP", "rmpn", 0xc00, 0x100}
)

// An object cannot be destroyed while another one uses it. UARs are exempt: when
// a process exits, the kernel may free them before their queues.
type object struct {
	id     uint32
	serial int // counts all objects made so far
	users  int
	uses   []*object
	state  any
}

// use replaces the list of objects that o depends on.
func (o *object) use(uses ...*object) {
	for _, u := range o.uses {
		u.users--
	}
	o.uses = uses
	for _, u := range o.uses {
		u.users++
	}
}

// create numbers a new object and reports the number in the command's output.
func (d *Device) create(k *kind, out ifc.View, state any, uses ...*object) *object {
	if d.objects[k] == nil {
		d.objects[k] = map[uint32]*object{}
	}
	if len(d.objects[k]) == int(k.count) {
		refuse(overLimit, "too many objects of kind %s", k.name)
	}
	for d.objects[k][k.first+d.lastID[k]] != nil {
		d.lastID[k] = (d.lastID[k] + 1) % k.count
	}
	d.created++
	o := &object{id: k.first + d.lastID[k], serial: d.created, state: state}
	o.use(uses...)
	d.objects[k][o.id] = o
	out.Set(k.field, o.id)
	return o
}

// need returns an object that a command names, or refuses the command.
func (d *Device) need(k *kind, id uint32) *object {
	o := d.objects[k][id]
	if o == nil {
		refuse(badResource, "no %s %#x", k.name, id)
	}
	return o
}

// find returns an object's state, or nil if there is no such object.
func find[T any](d *Device, k *kind, id uint32) *T {
	if o := d.objects[k][id]; o != nil {
		return o.state.(*T)
	}
	return nil
}

func allocate(k *kind) handler {
	return func(d *Device, _, out ifc.View) { d.create(k, out, nil) }
}

func destroy(k *kind) handler {
	return func(d *Device, in, _ ifc.View) {
		o := d.need(k, in.Get(k.field))
		if o.users > 0 {
			refuse(badState, "%s %#x is used by %d objects", k.name, o.id, o.users)
		}
		o.use()
		delete(d.objects[k], o.id)
		if s, ok := o.state.(interface{ close() }); ok {
			s.close()
		}
	}
}
