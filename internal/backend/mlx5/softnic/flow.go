package softnic

import (
	"slices"

	"golang.org/x/sys/unix"
)

type flowRule struct {
	object
	qp      *rssQP       // nil for a rule that leads to the kernel
	counter *flowCounter // or nil
}

const lastPriority = 15

// Rules returns how many flow rules are installed.
func (c *Card) Rules() (n int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, e := range c.flows.entries {
		n += len(e.rules)
	}
	return n
}

// createFlow follows ib_uverbs_ex_create_flow and mlx5_ib_create_flow.
func (r *request) createFlow() error {
	const maxSpecs = 10
	size, priority, count := int(r.in.u16(12)), r.in.u16(14), int(r.in[16])
	switch {
	case r.card.cfg.NoNetRaw:
		return refuse(unix.EPERM, "needs CAP_NET_RAW")
	case r.in.u32(0) != 0 || r.in.u16(17) != 0 || r.in.u32(20) != 0 || r.in[19] != portNumber || count > maxSpecs:
		return refuse(unix.EINVAL, "wrong flags, port, count or reserved fields")
	case r.in.u32(8) != 0:
		return refuse(unix.EOPNOTSUPP, "this card has no default or sniffer rules")
	case size > len(r.tail):
		return refuse(unix.ENOSPC, "the specifications are cut short")
	case !zero(r.tail[size:]):
		return refuse(unix.EOPNOTSUPP, "bytes follow the specifications")
	case priority > lastPriority:
		return refuse(unix.ENOMEM, "priority %d", priority)
	}
	h, err := lookup[*rssQP](r.context, r.in.u32(4))
	if err != nil {
		return err
	}
	s := specs{cfg: &r.card.cfg}
	if err := s.parse(r.tail[:size], count); err != nil {
		return err
	}
	r.tolerate(s.ignored, "a specification has a value without a mask")
	rule := &flowRule{qp: h}
	if err := r.card.install(rule, &s, priority); err != nil {
		return err
	}
	r.out.put32(4, r.add(rule, "flow", h))
	return nil
}

func (c *Card) install(rule *flowRule, s *specs, priority uint16) error {
	e, err := c.entryFor(s, priority)
	if err != nil {
		return err
	}
	if len(e.rules) > 0 && e.counter != rule.counter {
		c.fault("%s: an equal rule has another counter", CreateFlow)
	}
	e.counter = rule.counter
	e.exempt = rule.qp == nil
	e.setRules(append(e.rules, rule))
	if len(e.destinations) > 1 {
		c.fault("%s: an equal rule exists, so its packets are delivered twice", CreateFlow)
	}
	rule.onDestroy(func() {
		e.setRules(without(e.rules, rule))
		if len(e.rules) == 0 {
			c.flows.remove(e)
		}
	})
	return nil
}

// entryFor finds or adds the entry, as add_rule_fg does.
func (c *Card) entryFor(s *specs, priority uint16) (*flowEntry, error) {
	if s.multicast {
		priority = lastPriority + 1
	}
	id := entryID{s.pattern, priority}
	e := c.flows.entries[id]
	if e == nil {
		return c.flows.insert(id, s.pattern, s.tag), nil
	}
	if s.hasTag && s.tag != e.tag {
		return nil, refuse(unix.EEXIST, "an equal rule has another tag")
	}
	return e, nil
}

func (e *flowEntry) setRules(rules []*flowRule) {
	e.rules = rules
	e.destinations = nil
	for _, r := range rules {
		if !slices.Contains(e.destinations, r.qp) {
			e.destinations = append(e.destinations, r.qp)
		}
	}
}
