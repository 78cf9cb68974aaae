package discover

import (
	"slices"

	"github.com/millrace-io/millrace/internal/backend/mlx5/rdmanl"
)

// A Provider is a family of cards with a kernel-bypass interface of its own.
type Provider struct {
	Name string
	// Unusable says why millrace cannot drive it directly; empty if it can.
	Unusable string

	driver         uint32 // 0 if it is not a verbs provider
	pci            []pciRange
	minABI, maxABI uint64
}

type pciRange struct{ vendor, first, last uint64 }

// MLX5 is the provider that millrace has a driver for.
var MLX5 = &Provider{
	Name: "NVIDIA ConnectX (mlx5)", driver: rdmanl.DriverMLX5, minABI: 1, maxABI: 1,
	pci: []pciRange{{0x15b3, 0x1011, 0x10ff}, {0x15b3, 0x2101, 0x2101}, {0x15b3, 0xa2d2, 0xa2ff}},
}

var providers = []*Provider{
	MLX5,
	{
		Name: "Azure MANA", driver: rdmanl.DriverMANA, minABI: 1, maxABI: 1, pci: []pciRange{{0x1414, 0x00b9, 0x00ba}, {0x1414, 0x00c1, 0x00c1}},
		Unusable: "its raw queues take over the whole port and cannot steer by UDP port",
	},
	{
		Name: "HiSilicon hns", driver: rdmanl.DriverHNS, maxABI: 1, pci: []pciRange{{0x19e5, 0xa220, 0xa22f}},
		Unusable: "it has no raw-packet queue pair",
	},
	{
		Name: "HPE Cassini (cxi)", pci: []pciRange{{0x17db, 0x0501, 0x0501}, {0x1590, 0x0371, 0x0371}},
		Unusable: "the kernel has no verbs provider for it",
	},
}

func providerByDriver(id uint32) *Provider {
	return findProvider(func(p *Provider) bool { return id != 0 && p.driver == id })
}

func providerByPCI(vendor, device uint64) *Provider {
	return findProvider(func(p *Provider) bool {
		return slices.ContainsFunc(p.pci, func(r pciRange) bool { return r.vendor == vendor && r.first <= device && device <= r.last })
	})
}

func findProvider(match func(*Provider) bool) *Provider {
	if i := slices.IndexFunc(providers, match); i >= 0 {
		return providers[i]
	}
	return nil
}
