package classify

// A Shortcut is the flow that takes all of a port's datagrams, if it is less
// than Search.
type Shortcut = uint16

// Search is set in the Shortcut of a port that does not settle the flow. The
// other bits are then the class to try first, if there is one.
const Search Shortcut = 1 << 15

// Ports holds a Shortcut for each destination port. Assembly may read it as a
// [256]*[256]Shortcut, indexed by the port's high byte and then by its low one.
type Ports struct {
	pages [256]*portPage

	blank   *portPage // stands for each page of which no rule has named a port
	anyPort *classes  // of the rules for every port
	version version
}

type portPage struct {
	shortcuts [256]Shortcut
	classes   [256]*classes // of the rules that name the port
	version   version
}

// At returns a port's shortcut.
func (p *Ports) At(port uint16) Shortcut { return p.pages[port>>8].shortcuts[uint8(port)] }

func (p *Ports) classesAt(port uint16) *classes { return p.pages[port>>8].classes[uint8(port)] }

var noPorts = func() *Ports {
	p := new(Ports)
	p.setUnnamed(Search)
	return p
}()

// page returns a port's page, such that p's version may write it.
func (p *Ports) page(high uint8) *portPage {
	if p.pages[high].version != p.version {
		p.pages[high] = new(*p.pages[high])
		p.pages[high].version = p.version
	}
	return p.pages[high]
}

// unnamed returns the shortcut of the ports that no rule names.
func (p *Ports) unnamed() Shortcut { return p.blank.shortcuts[0] }

func (p *Ports) setUnnamed(s Shortcut) {
	old := p.blank
	p.blank = new(portPage)
	p.blank.fillUnnamed(s)
	for high, page := range p.pages {
		if page == old {
			p.pages[high] = p.blank
		} else {
			p.page(uint8(high)).fillUnnamed(s)
		}
	}
}

func (page *portPage) fillUnnamed(s Shortcut) {
	for low, named := range &page.classes {
		if named == nil {
			page.shortcuts[low] = s
		}
	}
}

// classes is an unchanging list of the classes of some rules, the most specific first.
type classes struct {
	class  class
	leaves int
	next   *classes
}

// plus returns the list with more leaves of a class, or fewer.
func (list *classes) plus(c class, leaves int) *classes {
	switch {
	case list == nil || list.class < c:
		return &classes{c, leaves, list}
	case list.class > c:
		return &classes{list.class, list.leaves, list.next.plus(c, leaves)}
	case list.leaves+leaves == 0:
		return list.next
	}
	return &classes{c, list.leaves + leaves, list.next}
}
