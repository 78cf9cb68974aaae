//go:build vm

package guest

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/millrace-io/millrace/internal/app/gen"
	"github.com/millrace-io/millrace/internal/app/gen/stamp"
	"github.com/millrace-io/millrace/internal/testutil"
)

// The far end's kernel and receiver judge the checksums that the card was asked to write.
func TestGenOnMLX5(t *testing.T) {
	const count, flows = 1500, 6
	kinds := []string{
		"--to 198.18.0.1:9000 --tiles 1", "--to '[fd00::1]:9000' --imix --tiles 2",
		"--to 198.18.0.1:9000 --gre 198.18.0.1 --size 501 --tiles 2", "--to '[fd00::1]:9000' --gre fd00::1 --tiles 1",
	}
	millrace, share := testutil.Millrace(t), t.TempDir()
	inGuest := `set -e; trap 'touch $VM_SHARE/done' EXIT; echo 0 >/proc/sys/net/ipv6/conf/eth0/disable_ipv6
		ip address add fd00::2/64 dev eth0 nodad; until grep -qs ready $VM_SHARE/log; do sleep 0.1; done`
	for i, kind := range kinds {
		inGuest += fmt.Sprintf("; %s gen %s --interface eth0 --backend mlx5 --flows %d --count %d --rate 1000 --latency --summary $VM_SHARE/%d",
			millrace, kind, flows, count, i)
	}
	inGuest += fmt.Sprintf("; %s gen --to 198.18.0.1:9001 --interface eth0 --backend mlx5 --count 5000", millrace)
	inPeer := "echo 0 >/proc/sys/net/ipv6/conf/wire/disable_ipv6; ip address add fd00::1/64 dev wire nodad; " + millrace +
		" run --flow udp:9000 --flow gre/udp:9000 --flow udp:9001 --output verify --output echo --summary $VM_SHARE/peer 2>$VM_SHARE/log &" +
		" until [ -e $VM_SHARE/done ]; do sleep 0.1; done; kill $!; wait $!"
	output := testutil.RunGuest(t, []string{"--share", share}, inGuest, inPeer)

	type summary struct {
		Backend string
		Sent    uint64
		Echo    gen.Echo
		Outputs map[string]struct{ Sequence stamp.Counts }
	}
	read := func(name string) (s summary) {
		text, err := os.ReadFile(filepath.Join(share, name))
		if err != nil || json.Unmarshal(text, &s) != nil {
			t.Fatalf("summary %s: %v: %s\n%s", name, err, text, output)
		}
		return s
	}
	for i, kind := range kinds {
		if s := read(fmt.Sprint(i)); s.Backend != "mlx5" || s.Sent != count || s.Echo.Answered != count {
			t.Errorf("%s: %+v", kind, s)
		}
	}
	got, n := read("peer").Outputs["verify"].Sequence, uint64(len(kinds))
	if want := (stamp.Counts{Streams: n*flows + 1, Unique: n*count + 5000, Reordered: got.Reordered}); got != want {
		t.Errorf("verified %+v, want %+v\n%s", got, want, output)
	}
}
