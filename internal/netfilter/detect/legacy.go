package detect

import (
	"encoding/binary"
	"errors"
	"io/fs"
	"os"
	"slices"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// The layouts in linux/netfilter_ipv4/ip_tables.h, netfilter_ipv6/ip6_tables.h and netfilter/x_tables.h.
const (
	soGetInfo, soGetEntries = 64, 65

	infoHookEntry, infoUnderflow, infoSize, infoLength = 36, 56, 80, 84
	entriesSize, entriesStart                          = 32, 40
	targetName, targetData                             = 2, 32
)

type legacyFamily struct {
	names         string
	domain, level int
	// targetOffset is where an entry keeps the offset of its target; the offset of the next entry follows.
	targetOffset int
}

var legacyFamilies = map[capture.Family]legacyFamily{
	capture.IPv4: {"/proc/thread-self/net/ip_tables_names", unix.AF_INET, unix.SOL_IP, 88},
	capture.IPv6: {"/proc/thread-self/net/ip6_tables_names", unix.AF_INET6, unix.SOL_IPV6, 140},
}

// legacyTables reads only the tables that the namespace already has, since asking for one creates it.
func legacyTables(family capture.Family) ([]Table, error) {
	f := legacyFamilies[family]
	names, err := os.ReadFile(f.names)
	if errors.Is(err, fs.ErrNotExist) { // this kernel has no legacy iptables, or no IPv6
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	var tables []Table
	for name := range strings.FieldsSeq(string(names)) {
		t := Table{TableID: capture.TableID{Family: family, Name: capture.TableName(name)}, Place: IptablesLegacy}
		if !slices.Contains(tableNames, t.Name) {
			continue
		}
		info, entries, err := f.fetch(name)
		if err != nil {
			return nil, err
		}
		var found bool
		if t.Hooked, found = f.scan(info, entries); found {
			tables = append(tables, t)
		}
	}
	return tables, nil
}

func (f legacyFamily) fetch(table string) (info, entries []byte, err error) {
	fd, err := unix.Socket(f.domain, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, err
	}
	defer unix.Close(fd)
	get := func(option int, buffer []byte) error {
		copy(buffer, table)
		length := uint32(len(buffer))
		_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), uintptr(f.level), uintptr(option),
			uintptr(unsafe.Pointer(&buffer[0])), uintptr(unsafe.Pointer(&length)), 0)
		if errno != 0 {
			return errno
		}
		return nil
	}
	for range 5 { // EAGAIN: the table changed between the two calls
		info = make([]byte, infoLength)
		if err = get(soGetInfo, info); err != nil {
			return nil, nil, err
		}
		entries = make([]byte, entriesStart+u32(info, infoSize))
		copy(entries[entriesSize:], info[infoSize:])
		if err = get(soGetEntries, entries); !errors.Is(err, unix.EAGAIN) {
			break
		}
	}
	return info, entries[entriesStart:], err
}

// scan walks a table's entries. A chain is an ERROR entry that holds its name, its rules, and a final
// RETURN; a jump is an entry with no target name, whose verdict is the offset of a chain's first rule.
func (f legacyFamily) scan(info, entries []byte) (hooked []capture.ChainName, found bool) {
	jumps := map[int]int{}      // entry -> the entry that it jumps to
	ourEntries := map[int]int{} // first entry of a chain of ours -> how many it has
	current := -1
	for at, next := 0, 0; at < len(entries); at = next {
		target := entries[at+int(binary.NativeEndian.Uint16(entries[at+f.targetOffset:])):]
		next = at + int(binary.NativeEndian.Uint16(entries[at+f.targetOffset+2:]))
		switch unix.ByteSliceToString(target[targetName:targetData]) {
		case "ERROR":
			if current = -1; capture.ChainName(unix.ByteSliceToString(target[targetData:])).Ours() {
				current, found = next, true
			}
			continue
		case "":
			jumps[at] = u32(target, targetData)
		}
		if current >= 0 {
			ourEntries[current]++
		}
	}
	for hook, name := range []capture.ChainName{unix.NF_INET_PRE_ROUTING: capture.Prerouting, unix.NF_INET_LOCAL_OUT: capture.Output} {
		first, end := u32(info, infoHookEntry+4*hook), u32(info, infoUnderflow+4*hook)
		for from, to := range jumps {
			if name != "" && first <= from && from < end && ourEntries[to] > 1 {
				hooked = append(hooked, name)
				break
			}
		}
	}
	return hooked, found
}

func u32(b []byte, at int) int { return int(binary.NativeEndian.Uint32(b[at:])) }
