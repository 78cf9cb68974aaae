// Package privilege makes every thread of the process a lesser user, with few
// capabilities. Linux keeps both for each thread, so libcap's psx repeats each
// call on all of them; unlike the standard library's, it also works with cgo.
package privilege

import (
	"fmt"
	"os"
	"os/user"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// A User is an account to become.
type User struct {
	Name     string
	uid, gid int
	groups   []int
}

// Lookup finds a user by name or number. UID:GID needs no account.
func Lookup(name string) (*User, error) {
	u, err := lookup(name)
	if err != nil {
		return nil, fmt.Errorf("there is no user %q; add one with useradd --system, or give UID:GID in numbers", name)
	}
	if u.uid == 0 {
		return nil, fmt.Errorf("user %q is root, which needs no capability to take over the host; name another", name)
	}
	return u, nil
}

func lookup(name string) (*User, error) {
	uid, gid, numeric := strings.Cut(name, ":")
	var groups []string
	if !numeric {
		account, err := user.Lookup(name)
		if err != nil {
			account, err = user.LookupId(name)
		}
		if err != nil {
			return nil, err
		}
		uid, gid = account.Uid, account.Gid
		groups, _ = account.GroupIds() // without /etc/group there are none
	}
	var ids []int
	for _, text := range append([]string{uid, gid}, groups...) {
		id, err := strconv.ParseUint(text, 10, 32)
		if err != nil || id == 1<<32-1 { // which means "leave as it is"
			return nil, strconv.ErrRange
		}
		ids = append(ids, int(id))
	}
	return &User{Name: name, uid: ids[0], gid: ids[1], groups: ids[2:]}, nil
}

// Become switches to the user for good, with those of the capabilities that the
// process has. No program that it runs can regain any privilege.
func (u *User) Become(keep Set) error {
	if err := u.become(keep); err != nil {
		return fmt.Errorf("becoming user %s: %w; start as root or as that user, or with CAP_SETUID and CAP_SETGID", u.Name, err)
	}
	return nil
}

func (u *User) become(keep Set) error {
	if err := prctl(unix.PR_SET_NO_NEW_PRIVS, 1); err != nil {
		return err
	}
	if err := emptyBoundingSet(); err != nil {
		return err
	}
	if os.Getuid() != u.uid || os.Geteuid() != u.uid || os.Getgid() != u.gid {
		for _, step := range []func() error{
			func() error { return prctl(unix.PR_SET_KEEPCAPS, 1) },
			func() error { return syscall.Setgroups(u.groups) },
			func() error { return syscall.Setresgid(u.gid, u.gid, u.gid) },
			func() error { return syscall.Setresuid(u.uid, u.uid, u.uid) },
			func() error { return prctl(unix.PR_SET_KEEPCAPS, 0) },
		} {
			if err := step(); err != nil {
				return err
			}
		}
	}
	_, err := Limit(keep)
	return err
}
