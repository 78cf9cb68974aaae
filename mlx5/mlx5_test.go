package mlx5

import (
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/backend/mlx5/softnic"
)

func TestDevices(t *testing.T) {
	card := softnic.New(softnic.Config{NoGRE: true, NoNetRaw: true, Memlock: -1})
	only := func() Device {
		t.Helper()
		list, err := devices(card.Kernel())
		if err != nil || len(list) != 1 {
			t.Fatalf("got %+v, %v", list, err)
		}
		return list[0]
	}
	want := Device{
		Name: "mlx5_0", Port: 1, Interface: card.Interface(), NUMANode: -1,
		Firmware: "22.39.1002", ChecksumOffload: true, MultiPacket: true, Timestamps: true,
	}
	if got := only(); got != want {
		t.Errorf("without privilege, got %+v, want %+v", got, want)
	}
	card.Refuse(softnic.OpenDevice, unix.EACCES)
	if got := only(); got.Name != "mlx5_0" || got.Err == nil || !strings.Contains(got.Err.Error(), "read and write") {
		t.Errorf("without access, got %+v", got)
	}
	card.Remove()
	if got := only(); got.Interface != card.Interface() || got.Err == nil || !strings.Contains(got.Err.Error(), "modprobe mlx5_ib") {
		t.Errorf("without the module, got %+v", got)
	}
	if err := card.Close(); err != nil {
		t.Error(err)
	}
}
