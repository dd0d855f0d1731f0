// Command multus stands in for both programs of thin Multus, for pods that have no extra network.
//
// As thin_entrypoint it installs the plugin, and once for each start embeds the first other configuration in
// 00-multus.conf, or from CNI 1.0.0 on in 00-multus.conflist. As the plugin it calls that embedded network,
// and like the real one it passes on none of the pod's annotations.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/version"
)

const netDir = "/host/etc/cni/net.d"

func main() {
	if filepath.Base(os.Args[0]) != "thin_entrypoint" {
		skel.PluginMainFuncs(skel.CNIFuncs{Add: add, Del: del}, version.All, "")
		return
	}
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM)
	if err := errors.Join(installPlugin(), writeConfig()); err != nil {
		log.Fatal(err)
	}
	<-stop
}

func installPlugin() error {
	program, err := os.ReadFile("/proc/self/exe")
	if err != nil {
		return err
	}
	return replace("/host/opt/cni/bin/multus", program, 0o755)
}

func writeConfig() error {
	paths, err := libcni.ConfFiles(netDir, []string{".conf", ".conflist"})
	paths = slices.DeleteFunc(paths, func(path string) bool { return strings.HasPrefix(filepath.Base(path), "00-multus.conf") })
	if len(paths) == 0 {
		return errors.Join(err, errors.New("there is no network to delegate to"))
	}
	delegate, err := os.ReadFile(paths[0])
	if err != nil {
		return err
	}
	network, err := libcni.NetworkConfFromBytes(delegate)
	if err != nil {
		return err
	}
	name, config := "00-multus.conflist", `{"cniVersion": %q, "name": "multus-cni-network", "plugins": [{"type": "multus", "delegates": [%s]}]}`
	if strings.HasPrefix(network.CNIVersion, "0.") {
		name, config = "00-multus.conf", `{"cniVersion": %q, "name": "multus-cni-network", "type": "multus", "delegates": [%s]}`
	}
	return replace(filepath.Join(netDir, name), fmt.Appendf(nil, config, network.CNIVersion, delegate), 0o600)
}

func replace(path string, content []byte, mode os.FileMode) error {
	if err := os.WriteFile(path+".new", content, mode); err != nil {
		return err
	}
	return os.Rename(path+".new", path)
}

func add(args *skel.CmdArgs) error {
	cni, network, call, err := delegation(args)
	if err != nil {
		return err
	}
	result, err := cni.AddNetworkList(context.Background(), network, call)
	if err != nil {
		return err
	}
	return result.Print()
}

func del(args *skel.CmdArgs) error {
	cni, network, call, err := delegation(args)
	if err != nil {
		return err
	}
	return cni.DelNetworkList(context.Background(), network, call)
}

func delegation(args *skel.CmdArgs) (*libcni.CNIConfig, *libcni.NetworkConfigList, *libcni.RuntimeConf, error) {
	var config struct{ Delegates [1]json.RawMessage }
	if err := json.Unmarshal(args.StdinData, &config); err != nil {
		return nil, nil, nil, err
	}
	call := &libcni.RuntimeConf{ContainerID: args.ContainerID, NetNS: args.Netns, IfName: args.IfName}
	for pair := range strings.SplitSeq(args.Args, ";") {
		key, value, _ := strings.Cut(pair, "=")
		call.Args = append(call.Args, [2]string{key, value})
	}
	network, err := libcni.NetworkConfFromBytes(config.Delegates[0])
	return libcni.NewCNIConfigWithCacheDir(filepath.SplitList(args.Path), "/var/lib/cni/multus", nil), network, call, err
}
