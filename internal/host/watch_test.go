package host

import (
	"errors"
	"testing"

	"github.com/mdlayher/netlink"
	"github.com/mdlayher/netlink/nltest"
	"golang.org/x/sys/unix"
)

func TestAWatcherSurvivesLostNotificationsAndReportsOtherErrors(t *testing.T) {
	errs := []error{unix.ENOBUFS, unix.EIO}
	conn := nltest.Dial(func([]netlink.Message) ([]netlink.Message, error) {
		err := errs[0]
		errs = errs[1:]
		return nil, err
	})
	var heard []Change
	w := &watcher{topic: Neighbours, notify: func(c Change) { heard = append(heard, c) }}
	w.start(conn, false)
	w.readers.Wait()
	if len(heard) != 2 || heard[0].Topics != Neighbours || heard[0].Neighbours != nil || !errors.Is(heard[1].Err, unix.EIO) {
		t.Errorf("heard %+v", heard)
	}
}
