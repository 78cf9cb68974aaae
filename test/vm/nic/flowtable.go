package nic

import (
	"sort"

	"github.com/millrace-io/millrace/test/vm/ifc"
)

// Actions of a flow entry, and the kinds of its destinations.
const (
	actionDrop    = 2
	actionForward = 4
	actionCount   = 8

	toTable = 1
	toTIR   = 2
)

type flowTable struct {
	level, size uint32
	miss        *flowTable
	groups      map[*flowGroup]bool
	entries     []*flowEntry // in order of index, which is their priority
}

// A flowGroup gives one match mask to a range of a table's indexes.
type flowGroup struct {
	table       *flowTable
	first, last uint32
	mask        []byte
}

func (g *flowGroup) close() { delete(g.table.groups, g) }

type flowEntry struct {
	object
	index, tag  uint32
	mask, value []byte
	tirs        []*tir
	next        *flowTable
	counters    []*traffic
}

func (d *Device) needTable(in ifc.View) (*object, *flowTable) {
	o := d.need(kindFlowTable, in.Get("table_id"))
	return o, o.state.(*flowTable)
}

// needLater returns a table that from may lead to; rising levels rule out loops.
func (d *Device) needLater(from *flowTable, id uint32) *object {
	o := d.need(kindFlowTable, id)
	if to := o.state.(*flowTable); to.level <= from.level {
		refuse(badParameter, "a table of level %d cannot lead to one of level %d", from.level, to.level)
	}
	return o
}

func (d *Device) setMiss(t *flowTable, ctx ifc.View) (uses []*object) {
	if !ctx.Is("table_miss_action") {
		t.miss = nil
		return nil
	}
	o := d.needLater(t, ctx.Get("table_miss_id"))
	t.miss = o.state.(*flowTable)
	return []*object{o}
}

func (d *Device) createFlowTable(in, out ifc.View) {
	if in.Is("table_type") {
		refuse(badParameter, "only NIC receive tables are modelled")
	}
	ctx := in.Sub("flow_table_context")
	t := &flowTable{level: ctx.Get("level"), size: 1 << ctx.Get("log_size"), groups: map[*flowGroup]bool{}}
	d.create(kindFlowTable, out, t, d.setMiss(t, ctx)...)
}

func (d *Device) modifyFlowTable(in, _ ifc.View) {
	o, t := d.needTable(in)
	o.use(d.setMiss(t, in.Sub("flow_table_context"))...)
}

func (d *Device) destroyFlowTable(in, out ifc.View) {
	_, t := d.needTable(in)
	destroy(kindFlowTable)(d, in, out)
	if d.root == t {
		d.root = nil
	}
}

func (d *Device) setRoot(in, _ ifc.View) {
	if disconnect := in.Is("op_mod"); disconnect {
		d.root = nil
	} else {
		_, d.root = d.needTable(in)
	}
}

func (d *Device) createFlowGroup(in, out ifc.View) {
	o, t := d.needTable(in)
	g := &flowGroup{table: t, first: in.Get("start_flow_index"), last: in.Get("end_flow_index")}
	if g.first > g.last || g.last >= t.size {
		refuse(badParameter, "indexes %d to %d in a table of %d", g.first, g.last, t.size)
	}
	for other := range t.groups {
		if g.first <= other.last && other.first <= g.last {
			refuse(badParameter, "indexes %d to %d overlap another group", g.first, g.last)
		}
	}
	g.mask = d.matchMask(in.Bytes("match_criteria"), in.Get("match_criteria_enable"))
	d.create(kindFlowGroup, out, g, o)
	t.groups[g] = true
}

func (d *Device) setFlowEntry(in, _ ifc.View) {
	_, t := d.needTable(in)
	ctx := in.Sub("flow_context")
	group := d.need(kindFlowGroup, ctx.Get("group_id"))
	g := group.state.(*flowGroup)
	e := &flowEntry{index: in.Get("flow_index"), tag: ctx.Get("flow_tag"), mask: g.mask, value: ctx.Bytes("match_value")}
	if g.table != t || e.index < g.first || e.index > g.last {
		refuse(badParameter, "index %d is not in group %#x", e.index, group.id)
	}
	uses := []*object{group}
	if counts := ctx.Get("action")&actionCount != 0; counts != ctx.Is("flow_counter_list_size") {
		refuse(badParameter, "the count action and its counters must come together")
	}
	for i := range ctx.Get("flow_counter_list_size") {
		item := d.cfg.Header.View("flow_counter_list", ctx.Bytes("destination")[8*(ctx.Get("destination_list_size")+i):])
		o := d.need(kindFlowCounter, item.Get("flow_counter_id"))
		e.counters = append(e.counters, o.state.(*traffic))
		uses = append(uses, o)
	}
	switch action := ctx.Get("action") &^ actionCount; action {
	case actionDrop:
	case actionForward:
		for i := 0; i < int(ctx.Get("destination_list_size")); i++ {
			dest := d.cfg.Header.View("dest_format_struct", ctx.Bytes("destination")[8*i:])
			var o *object
			switch id := dest.Get("destination_id"); dest.Get("destination_type") {
			case toTIR:
				o = d.need(kindTIR, id)
				e.tirs = append(e.tirs, o.state.(*tir))
			case toTable:
				o = d.needLater(t, id)
				e.next = o.state.(*flowTable)
			default:
				refuse(badParameter, "destination type %d is not modelled", dest.Get("destination_type"))
			}
			uses = append(uses, o)
		}
	default:
		refuse(badParameter, "action %#x is not modelled", action)
	}
	i, exists := t.locate(e.index)
	if modify := in.Is("op_mod"); modify != exists {
		refuse(badState, "index %d: in use %t, modifying %t", e.index, exists, modify)
	}
	if exists {
		t.entries[i].use()
	} else {
		t.entries = append(t.entries, nil)
		copy(t.entries[i+1:], t.entries[i:])
	}
	e.use(uses...)
	t.entries[i] = e
}

func (d *Device) deleteFlowEntry(in, _ ifc.View) {
	_, t := d.needTable(in)
	i, exists := t.locate(in.Get("flow_index"))
	if !exists {
		refuse(badResource, "no entry at index %d", in.Get("flow_index"))
	}
	t.entries[i].use()
	t.entries = append(t.entries[:i], t.entries[i+1:]...)
}

func (t *flowTable) locate(index uint32) (i int, exists bool) {
	i = sort.Search(len(t.entries), func(i int) bool { return t.entries[i].index >= index })
	return i, i < len(t.entries) && t.entries[i].index == index
}
