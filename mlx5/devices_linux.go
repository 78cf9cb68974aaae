package mlx5

import (
	driver "github.com/millrace-io/millrace/internal/backend/mlx5"
	"github.com/millrace-io/millrace/internal/backend/mlx5/discover"
	"github.com/millrace-io/millrace/internal/backend/mlx5/sys"
)

func hostDevices() ([]Device, error) { return devices(sys.Linux{}) }

func devices(k sys.Kernel) ([]Device, error) {
	host, err := discover.Scan(k)
	if err != nil {
		return nil, err
	}
	var list []Device
	for _, link := range host.Links {
		if host.Provider(link) != discover.MLX5 {
			continue
		}
		d := Device{Interface: link.Name}
		d.NUMANode, _ = discover.Locality(k.Sysfs(), link.Name)
		card, err := host.Find(link.Name)
		if d.Err = err; err == nil {
			caps, err := driver.Probe(k, card)
			d.Name, d.Port, d.Err, d.Firmware = card.Port.Device, int(card.Port.Number), err, caps.Firmware
			d.GREOffload, d.ChecksumOffload, d.MultiPacket, d.Timestamps = caps.GRE, caps.Checksums, caps.MultiPacket, caps.Clock
		}
		list = append(list, d)
	}
	return list, nil
}
