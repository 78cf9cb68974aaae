package classify

// A Shortcut is the flow that takes all of a port's datagrams, if it is less
// than Search.
type Shortcut = uint16

// Search is set in the Shortcut of a port that does not settle the flow.
const Search Shortcut = 1 << 15

// searchGroups is the Shortcut of a port that has groups, and opens no tunnel.
const searchGroups = Search | 1

// Ports holds a Shortcut for each destination port. Assembly may read it as a
// [256]*[256]Shortcut, indexed by the port's high byte and then by its low one.
type Ports struct {
	pages   [256]*portPage // those that are alike may be one, as within a wide range
	version version
}

type portPage struct {
	shortcuts [256]Shortcut
	groups    [256]*group
	version   version
}

// At returns a port's shortcut.
func (p *Ports) At(port uint16) Shortcut { return p.pages[port>>8].shortcuts[uint8(port)] }

func (p *Ports) groupsAt(port uint16) *group { return p.pages[port>>8].groups[uint8(port)] }

var noPorts = func() *Ports {
	var p Ports
	blank := new(portPage)
	for i := range p.pages {
		p.pages[i] = blank
		blank.shortcuts[i] = Search
	}
	return &p
}()

func shortcutOf(list *group) Shortcut {
	switch {
	case list == nil || list.class == opensTunnel:
		return Search
	case list.class.settled():
		return list.flow
	}
	return searchGroups
}

// edited returns p with the edit made to every port of its group. It writes to p
// itself only if p is of version v.
func (p *Ports) edited(edit *listEdit, v version) *Ports {
	if p.version != v {
		p = new(*p)
		p.version = v
	}
	first, last := int(edit.group.ports.first), int(edit.group.ports.last)
	if first != last {
		edit.done = map[*group]*group{}
	}
	var before, after *portPage // the last page that the range covered wholly
	for high := first >> 8; high <= last>>8; high++ {
		page := p.pages[high]
		from, to := max(first-high<<8, 0), min(last-high<<8, 0xff)
		whole := to-from == 0xff
		if whole && page == before {
			after.version = 0 // it is shared now, so a later edit must copy it
			p.pages[high] = after
			continue
		}
		p.pages[high] = page.edited(edit, high, from, to, v)
		if whole {
			before, after = page, p.pages[high]
		}
	}
	return p
}

func (page *portPage) edited(edit *listEdit, high, from, to int, v version) *portPage {
	if page.version != v {
		page = new(*page)
		page.version = v
	}
	var before, after *group
	for low := from; low <= to; low++ {
		if low == from || page.groups[low] != before {
			before = page.groups[low]
			after = edit.apply(before)
			if after != nil && after.ranges > MaxRanges {
				edit.crowdedPort = high<<8 | low
			}
		}
		page.groups[low] = after
		page.shortcuts[low] = shortcutOf(after)
	}
	return page
}
