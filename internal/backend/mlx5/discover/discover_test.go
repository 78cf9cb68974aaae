package discover

import (
	"cmp"
	"fmt"
	"io/fs"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/backend/mlx5/sys"
	"github.com/millrace-io/millrace/internal/host"
)

// A machine is a made-up host, as sysfs and RDMA netlink show it.
type machine struct {
	sys.Linux
	links     []host.Link
	devices   []device
	files     fstest.MapFS
	noNetlink bool
}

type device struct {
	name        string
	netdev      int
	driver, abi uint32
	noNode      bool
}

func (m *machine) Links() ([]host.Link, error) { return m.links, nil }
func (m *machine) Sysfs() fs.FS                { return m.files }

func (m *machine) DialRDMA() (host.Netlink, error) {
	if m.noNetlink {
		return nil, unix.EPROTONOSUPPORT
	}
	return socket{m}, nil
}

type socket struct{ *machine }

func (socket) Close() error { return nil }

func (s socket) Execute(request netlink.Message) (replies []netlink.Message, err error) {
	asked := -1
	for d, _ := netlink.NewAttributeDecoder(request.Data); d.Next(); {
		if d.Type() == 1 {
			asked = int(d.Uint32())
		}
	}
	for i, d := range s.devices {
		e := netlink.NewAttributeEncoder()
		switch kind := request.Header.Type; {
		case kind == 0x1401:
			e.Uint32(1, uint32(i))
			e.String(2, d.name)
		case i != asked:
			continue
		case kind == 0x1405:
			e.Uint32(3, 1)
			if d.netdev != 0 {
				e.Uint32(50, uint32(d.netdev))
			}
		case d.noNode:
			return nil, unix.ENOENT
		default:
			e.String(70, fmt.Sprint("uverbs", i))
			e.Uint64(71, uint64(d.abi))
			e.Uint64(72, unix.Mkdev(231, 192+uint32(i)))
			e.Uint32(73, d.driver)
		}
		data, _ := e.Encode()
		replies = append(replies, netlink.Message{Data: data})
	}
	return replies, nil
}

func (m *machine) write(name string, value any) {
	m.files[name] = &fstest.MapFile{Data: fmt.Appendln(nil, value)}
}

// link adds an interface, with the next index.
func (m *machine) link(l host.Link) int {
	l.Index = len(m.links) + 1
	m.links = append(m.links, l)
	return l.Index
}

// port adds a card's interface, and its RDMA device if that has a name. No
// device has a GID, as with RoCE off.
func (m *machine) port(l host.Link, vendor, part int, d device) int {
	index, pci := m.link(l), "class/net/"+l.Name+"/device/"
	m.write(pci+"vendor", fmt.Sprintf("%#06x", vendor))
	m.write(pci+"device", fmt.Sprintf("%#06x", part))
	if d.name == "" {
		return index
	}
	m.write(pci+"infiniband/"+d.name+"/node_type", "1: CA")
	m.write("class/infiniband/"+d.name+"/ports/1/state", "4: ACTIVE")
	if node := fmt.Sprint("class/infiniband_verbs/uverbs", len(m.devices)); !d.noNode {
		m.write(node+"/ibdev", d.name)
		m.write(node+"/abi_version", d.abi)
		m.write(node+"/dev", fmt.Sprint("231:", 192+len(m.devices)))
	}
	d.netdev = cmp.Or(d.netdev, index)
	m.devices = append(m.devices, d)
	return index
}

func (m *machine) connectX(name string, master int, deviceName string) int {
	return m.port(host.Link{Name: name, Master: master}, 0x15b3, 0x101d, device{name: deviceName, driver: 1, abi: 1})
}

func hardwareBond(m *machine) int {
	bond := m.link(host.Link{Name: "bond0", Kind: "bond"})
	m.connectX("eth0", bond, "mlx5_bond_0")
	m.connectX("eth1", bond, "")
	return bond
}

func bondOfSlots(m *machine, first, second string) {
	bond := m.link(host.Link{Name: "it", Kind: "bond"})
	m.connectX("eth0", bond, "rocep65s0f0")
	m.connectX("eth1", bond, "")
	m.write("class/net/eth0/device/uevent", "DRIVER=mlx5_core\nPCI_SLOT_NAME="+first)
	m.write("class/net/eth1/device/uevent", "DRIVER=mlx5_core\nPCI_SLOT_NAME="+second)
}

func card(vendor, part int, d device) func(*machine) {
	return func(m *machine) { m.port(host.Link{Name: "it"}, vendor, part, d) }
}

func TestFind(t *testing.T) {
	for name, c := range map[string]struct {
		build func(*machine)
		want  string // device, node and physical interface, or a part of the error
	}{
		"index 0":     {build: func(m *machine) { m.connectX("it", 0, "mlx5_0") }, want: "mlx5_0 uverbs0 231:192 it"},
		"second port": {build: func(m *machine) { m.connectX("eth0", 0, "mlx5_0"); m.connectX("it", 0, "rocep1s0f1") }, want: "rocep1s0f1 uverbs1 231:193 it"},
		"unnamed interface": {build: func(m *machine) {
			m.connectX("it", 0, "mlx5_0")
			m.devices[0].netdev = 0
		}, want: "mlx5_0 uverbs0 231:192 it"},
		"under soft RoCE": {build: func(m *machine) {
			m.devices = []device{{name: "rxe0", netdev: 1, driver: 14, abi: 2}}
			m.connectX("it", 0, "mlx5_0")
		}, want: "mlx5_0 uverbs1 231:193 it"},
		"QinQ": {build: func(m *machine) {
			m.link(host.Link{Name: "it", Kind: "vlan", Parent: m.link(host.Link{Name: "v", Kind: "vlan", Parent: m.connectX("eth0", 0, "mlx5_0")})})
		}, want: "mlx5_0 uverbs0 231:192 eth0"},
		"VLAN on a bond": {build: func(m *machine) { m.link(host.Link{Name: "it", Kind: "vlan", Parent: hardwareBond(m)}) }, want: "mlx5_bond_0 uverbs0 231:192 eth0"},
		"Azure":          {build: func(m *machine) { m.connectX("vf", m.link(host.Link{Name: "it"}), "mlx5_0") }, want: "mlx5_0 uverbs0 231:192 vf"},
		"software bond": {build: func(m *machine) {
			bond := m.link(host.Link{Name: "it", Kind: "bond"})
			m.connectX("eth0", bond, "mlx5_0")
			m.connectX("eth1", bond, "mlx5_1")
		}, want: "one engine on each member"},
		"renamed bond":                        {build: func(m *machine) { bondOfSlots(m, "0000:41:00.0", "0000:41:00.1") }, want: "rocep65s0f0 uverbs0 231:192 eth0"},
		"bond of two cards, one without RDMA": {build: func(m *machine) { bondOfSlots(m, "0000:41:00.0", "0000:42:00.0") }, want: "one engine on each member"},
		"bond with another maker's port": {build: func(m *machine) {
			bond := m.link(host.Link{Name: "it", Kind: "bond"})
			m.connectX("eth0", bond, "mlx5_bond_0")
			m.port(host.Link{Name: "eth1", Master: bond}, 0x8086, 0x1572, device{})
		}, want: "one engine on each member"},
		"empty bond": {build: func(m *machine) { m.link(host.Link{Name: "it", Kind: "bond"}) }, want: "no port under it"},
		"bridge":     {build: func(m *machine) { m.connectX("eth0", m.link(host.Link{Name: "it", Kind: "bridge"}), "mlx5_0") }, want: "not a ConnectX port"},
		"VLANs from another namespace": {build: func(m *machine) {
			m.link(host.Link{Name: "it", Kind: "vlan", Parent: 2})
			m.link(host.Link{Name: "v", Kind: "vlan", Parent: 1})
		}, want: "not a ConnectX port"},
		"no such name":       {build: func(m *machine) { m.connectX("eth0", 0, "mlx5_0") }, want: "this host has eth0"},
		"no mlx5_ib":         {build: card(0x15b3, 0x1017, device{}), want: "run modprobe mlx5_ib"},
		"no mlx5_ib, newest": {build: card(0x15b3, 0x2101, device{}), want: "run modprobe mlx5_ib"},
		"no ib_uverbs":       {build: card(0x15b3, 0xa2dc, device{name: "mlx5_0", noNode: true}), want: "run modprobe ib_uverbs"},
		"provider ABI":       {build: card(0x15b3, 0x1017, device{name: "mlx5_0", driver: 1, abi: 2}), want: "provider ABI 2"},
		"core ABI": {build: func(m *machine) {
			m.connectX("it", 0, "mlx5_0")
			m.write("class/infiniband_verbs/abi_version", 7)
		}, want: "uverbs ABI 7"},
		"ConnectX-3":         {build: card(0x15b3, 0x1007, device{name: "mlx4_0", driver: 2, abi: 4}), want: "not a ConnectX port"},
		"MANA":               {build: card(0x1414, 0x00ba, device{name: "mana_0", driver: 20, abi: 1}), want: "Azure MANA"},
		"hns":                {build: card(0x19e5, 0xa222, device{name: "hns_0", driver: 12, abi: 1}), want: "HiSilicon hns"},
		"Cassini 1":          {build: card(0x17db, 0x0501, device{}), want: "HPE Cassini"},
		"Cassini 2, a verbs": {build: card(0x1590, 0x0371, device{name: "cxi_0", driver: 99}), want: "HPE Cassini"},
	} {
		for _, noNetlink := range []bool{false, true} {
			m := &machine{files: fstest.MapFS{}, noNetlink: noNetlink}
			m.write("class/infiniband_verbs/abi_version", 6)
			c.build(m)
			if got := find(t, m, "it"); !strings.Contains(got, c.want) {
				t.Errorf("%s (without netlink: %v): got %q, want %q", name, noNetlink, got, c.want)
			}
		}
	}
}

func find(t *testing.T, m *machine, name string) string {
	host, err := Scan(m)
	if err != nil {
		t.Fatal(err)
	}
	card, err := host.Find(name)
	if err != nil {
		return err.Error()
	}
	if card.ByNetlink == m.noNetlink || card.Port.Number != 1 || card.ByNetlink && m.devices[card.Port.DeviceIndex].name != card.Port.Device {
		t.Errorf("found %+v", card)
	}
	return fmt.Sprintf("%s %s %d:%d %s", card.Port.Device, card.Node.Name, unix.Major(card.Node.DeviceNumber), unix.Minor(card.Node.DeviceNumber), card.Physical.Name)
}

func TestABondAfterFailover(t *testing.T) {
	m := &machine{files: fstest.MapFS{}}
	hardwareBond(m)
	if got := find(t, m, "eth1"); !strings.Contains(got, "name the bond") {
		t.Errorf("the idle member: %s", got)
	}
	m.devices[0].netdev = 3
	if got := find(t, m, "bond0"); !strings.HasPrefix(got, "mlx5_bond_0 uverbs0") {
		t.Errorf("the bond: %s", got)
	}
}

func TestLocality(t *testing.T) {
	m := &machine{files: fstest.MapFS{}}
	m.write("class/net/eth0/device/numa_node", 1)
	m.write("class/net/eth0/device/local_cpulist", "8-15,24-31")
	if node, cpus := Locality(m.files, "eth0"); node != 1 || cpus != "8-15,24-31" {
		t.Errorf("got node %d and CPUs %q", node, cpus)
	}
	if node, cpus := Locality(m.files, "lo"); node != -1 || cpus != "" {
		t.Errorf("without a device, got node %d and CPUs %q", node, cpus)
	}
}
