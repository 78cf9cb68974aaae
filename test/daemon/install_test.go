package daemon_test

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"
	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/testutil"
)

const demoDelivers = `^\d+ offered: [1-9]\d* delivered`

// TestDeb installs into overlays, which end with the test's mount namespace.
func TestDeb(t *testing.T) {
	const debVariable = "MILLRACE_TEST_DEB"
	testutil.NeedRoot(t)
	testutil.NeedTool(t, "dpkg", "lintian", "systemd-analyze", "setpriv")
	if os.Getenv(debVariable) == "" { // before isolation, as it may download nfpm
		dir := t.TempDir()
		testutil.Sh(t, "VERSION=v1.2.3-rc1 "+source("configs/package/build")+" "+dir)
		t.Setenv(debVariable, testutil.Must(filepath.Glob(dir + "/millrace_1.2.3~rc1_*.deb"))[0])
		testutil.Sh(t, `lintian --allow-root --fail-on error,warning "$`+debVariable+`"`)
	}
	if !testutil.Isolate(t) {
		return
	}
	// An empty /run keeps the package's scripts away from this machine's systemd.
	testutil.Sh(t, `set -e; mount -t tmpfs tmpfs /run
		for d in etc usr var; do
			mkdir /run/$d.upper /run/$d.work
			mount -t overlay overlay -o lowerdir=/$d,upperdir=/run/$d.upper,workdir=/run/$d.work /$d
		done
		dpkg --no-triggers --path-include='*' --install "$`+debVariable+`"`)
	expect(t, testutil.Sh(t, "/usr/bin/millrace version && /usr/bin/millrace demo --duration 300ms"), `^millrace v1.2.3~rc1 `, demoDelivers)
	expect(t, testutil.Sh(t, "zcat /usr/share/man/man1/millrace.1.gz /usr/share/man/man1/millrace-run.1.gz"), `millrace-top\(1\)`, `udp:\[ADDR:\]PORT`)
	expect(t, testutil.Sh(t, `bash -c '. /usr/share/bash-completion/completions/millrace && complete -p millrace'`), "__start_millrace")
	if out := testutil.Sh(t, "systemd-analyze verify --man=no /usr/lib/systemd/system/millrace.service"); strings.Contains(out, "millrace") {
		t.Errorf("systemd-analyze says %s", out)
	}
	expect(t, testutil.Sh(t, `dpkg-deb --field "$`+debVariable+`" Depends`), "procps") // has /bin/kill
	checkInstalledLinks(t)
	runAsTheUnit(t)
	testutil.Sh(t, "dpkg --no-triggers --purge millrace && ! test -e /usr/bin/millrace && ! test -e /etc/millrace")
}

func checkInstalledLinks(t *testing.T) {
	const dir = "/usr/share/doc/millrace"
	relativeLink := regexp.MustCompile(`\]\(([^):#\s]+)[#)]`)
	links := 0
	for _, page := range testutil.Must(filepath.Glob(dir + "/*.md")) {
		for _, link := range relativeLink.FindAllStringSubmatch(string(testutil.Must(os.ReadFile(page))), -1) {
			links++
			if _, err := os.Stat(filepath.Join(dir, link[1])); err != nil {
				t.Errorf("%s has a dead link: %v", page, err)
			}
		}
	}
	if links == 0 {
		t.Error("no page with a link was installed")
	}
}

// runAsTheUnit gives the unit's command its user and capabilities, though not
// its sandbox, and has it start on AF_XDP.
func runAsTheUnit(t *testing.T) {
	unit := string(testutil.Must(os.ReadFile("/usr/lib/systemd/system/millrace.service")))
	setting := func(name string) string {
		return regexp.MustCompile("(?m)^" + name + "=(.*)").FindStringSubmatch(unit)[1]
	}
	caps := strings.NewReplacer("cap_", "+", " ", ",").Replace(strings.ToLower(setting("AmbientCapabilities")))
	if unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: unix.RLIM_INFINITY, Max: unix.RLIM_INFINITY}) != nil {
		caps += ",+ipc_lock" // stands in for LimitMEMLOCK= where even root may not raise it
	}
	testutil.NewPeer(t, 1)
	args := fmt.Sprintf("--reuid %s --regid %[1]s --init-groups --no-new-privs --inh-caps -all,%s --ambient-caps -all,%[2]s --bounding-set -all,%[2]s %s --backend afxdp --interface %s",
		setting("User"), caps, setting("ExecStart"), testutil.HostLink)
	d := testutil.Start(t, exec.Command("setpriv", strings.Fields(args)...))
	send(9000, 3)
	awaitFlow(t, "example", 3)
	expect(t, d.Log.String(), `dropped privileges.*"millrace".*CAP_BPF"`)
	testutil.Sh(t, setting("ExecReload"))
	d.Stop()
}

func TestGoInstallFromAFreshClone(t *testing.T) {
	testutil.NeedTool(t, "git")
	if _, err := os.Stat(source(".git")); err != nil {
		testutil.Skip(t, "needs a git checkout")
	}
	expect(t, testutil.Sh(t, fmt.Sprintf(`set -e; cd %s; git clone --quiet %s clone; cd clone
		if grep -w replace go.mod; then echo "a replace line stops go install ...@latest"; exit 1; fi
		GOBIN=$PWD/../bin GOWORK=off go install ./cmd/millrace
		../bin/millrace demo --duration 300ms`, t.TempDir(), testutil.Root())), demoDelivers)
}

// TestDaemonSet runs the pod's command with its file and capabilities, and tries its probes.
func TestDaemonSet(t *testing.T) {
	testutil.NeedTool(t, "setpriv")
	if !testutil.Isolate(t) {
		return
	}
	var manifests struct {
		Data map[string]string
		Spec struct {
			Template struct {
				Spec struct {
					Containers []struct {
						Args     []string
						Security struct{ Capabilities struct{ Add []string } } `yaml:"securityContext"`
					}
				}
			}
		}
	}
	text := readSource("configs/kubernetes/daemonset.yaml")
	for document := range strings.SplitSeq(text, "\n---\n") {
		if err := yaml.Unmarshal([]byte(document), &manifests); err != nil {
			t.Fatal(err)
		}
	}
	dir, pod := openDir(t), manifests.Spec.Template.Spec.Containers[0]
	write(t, filepath.Join(dir, "millrace.toml"), manifests.Data["millrace.toml"])
	testutil.NewPeer(t, 2)
	testutil.Sh(t, "ip address add 198.18.0.100/32 dev lo && ip route add 198.18.2.0/24 via "+testutil.PeerIP4)
	args := "--no-new-privs --inh-caps -all --bounding-set -all,+" + strings.ToLower(strings.Join(pod.Security.Capabilities.Add, ",+")) + " " + testutil.Millrace(t) + " " +
		strings.NewReplacer("/etc/millrace", dir, "$(NODE_IP)", testutil.HostIP4).Replace(strings.Join(pod.Args, " "))
	d := testutil.Start(t, exec.Command("setpriv", strings.Fields(args)...))
	expect(t, d.Log.String(), `"backend":"afxdp"`, `dropped privileges`)
	for _, probe := range regexp.MustCompile(`path: (/\w+)`).FindAllStringSubmatch(text, -1) {
		_, body := get("http://" + net.JoinHostPort(testutil.HostIP4, "9464") + probe[1])
		expect(t, body, "^ok$")
	}
	d.Stop()
}
