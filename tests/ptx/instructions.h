// What each instruction does to a warp. Decoding takes the modifiers that it knows, and any that is left over
// makes the instruction unknown. Approximate instructions are computed exactly.
#pragma once

#include <cfenv>
#include <functional>
#include <sstream>

#include "memory.h"

enum SpecialRegister { TID = 0, NTID = 3, CTAID = 6, NCTAID = 9, LANEID = 12, WARPID = 13, CARRY = 14 };

using Lanes = std::array<u64, 32>;
using Operand = std::vector<int>;

struct Warp {
  std::vector<Lanes> registers;
  std::map<int, uint32_t> paths;  // the lanes that wait at each instruction
  uint32_t active;
  Memory* memory;
  void** parameters;
  u64 local_bytes;  // of a thread

  Lanes& operator[](int number) { return registers[number]; }
  Lanes& operator[](const Operand& operand) { return registers[operand.at(0)]; }

  u64 address(const Operand& operand, int lane, bool is_shared) {
    u64 sum = registers[operand[0]][lane] + registers[operand[1]][lane];
    return is_shared ? uint32_t(sum) : sum;
  }
};

#define EACH_LANE(warp) \
  for (int lane = 0; lane < 32; ++lane) \
    if (warp.active >> lane & 1)

using Action = std::function<void(Warp&)>;

// A collective waits for all lanes of its warp, and a barrier for all warps too.
enum class Flow { plain, collective, barrier, branch, exit };

struct Instruction {
  int line, guard;
  bool negated;
  std::string opcode;
  std::vector<Operand> operands;
  Flow flow = Flow::plain;
  int rounding = FE_TONEAREST;
  Action run = [](Warp&) {};
};

class Decoder {
 public:
  explicit Decoder(Instruction& instruction) : instruction(instruction), x(instruction.operands) {
    std::istringstream words(instruction.opcode);
    std::getline(words, name, '.');
    for (std::string word; std::getline(words, word, '.');)
      if (TYPES.count(word)) types.push_back(type = TYPES.at(word));
      else modifiers.push_back(word == "shared::cta" ? "shared" : word);
  }

  void decode() {
    static const std::map<std::string, Action (Decoder::*)()> families = {
        {"bra", &Decoder::control}, {"ret", &Decoder::control}, {"exit", &Decoder::control},
        {"trap", &Decoder::control}, {"bar", &Decoder::control}, {"barrier", &Decoder::control},
        {"ld", &Decoder::load_or_store}, {"st", &Decoder::load_or_store}, {"cp", &Decoder::copy},
        {"atom", &Decoder::atomic}, {"red", &Decoder::atomic},
        {"mov", &Decoder::move}, {"cvta", &Decoder::move}, {"cvt", &Decoder::convert},
        {"setp", &Decoder::compare}, {"shfl", &Decoder::shuffle}, {"redux", &Decoder::reduce},
        {"vote", &Decoder::vote}, {"mma", &Decoder::matrix_product},
        {"ldmatrix", &Decoder::matrix_access}, {"stmatrix", &Decoder::matrix_access},
    };
    auto family = families.find(name);
    bool is_real = type.is_float() && name != "selp";
    auto arithmetic = is_real ? &Decoder::real_arithmetic : &Decoder::integer_arithmetic;
    instruction.run = (this->*(family != families.end() ? family->second : arithmetic))();
    if (!instruction.run || !modifiers.empty()) throw Fault("unknown instruction");
  }

 private:
  Instruction& instruction;
  std::vector<Operand> x;
  std::string name;
  std::vector<std::string> modifiers;
  std::vector<Type> types;
  Type type;  // the last

  // The first of these modifiers that is there, or "".
  std::string take(std::initializer_list<const char*> words) {
    auto found = std::find_first_of(modifiers.begin(), modifiers.end(), words.begin(), words.end());
    if (found == modifiers.end()) return "";
    std::string word = *found;
    modifiers.erase(found);
    return word;
  }

  bool has(const char* word) { return !take({word}).empty(); }

  void ignore(std::initializer_list<const char*> words) {
    while (!take(words).empty()) continue;
  }

  void ignore_cache_hints() {
    ignore({"ca", "cg", "cs", "cv", "wb", "wt", "nc", "L1::evict_first", "L1::evict_last", "L2::evict_first",
            "L2::evict_last", "L2::cache_hint", "L2::128B"});
  }

  // Whether it rounds to a whole number.
  bool take_rounding() {
    static const std::map<char, int> modes = {{'n', FE_TONEAREST}, {'z', FE_TOWARDZERO}, {'m', FE_DOWNWARD},
                                              {'p', FE_UPWARD}};
    std::string word = take({"rn", "rz", "rm", "rp", "rni", "rzi", "rmi", "rpi"});
    if (!word.empty()) instruction.rounding = modes.at(word[1]);
    return word.size() == 3;
  }

  void wait_for_the_warp() {
    ignore({"sync", "aligned"});
    instruction.flow = Flow::collective;
  }

  // The first operand becomes a function of up to four others.
  template <class Function>
  Action lanewise(Function function) {
    std::array<int, 5> r{};
    for (size_t i = 0; i < x.size(); ++i) {
      if (x[i].size() != 1 || i >= r.size()) return {};
      r[i] = x[i][0];
    }
    return [=](Warp& w) {
      EACH_LANE(w) w[r[0]][lane] = function(w[r[1]][lane], w[r[2]][lane], w[r[3]][lane], w[r[4]][lane]);
    };
  }

  Action control() {
    ignore({"uni", "cta", "aligned"});
    if (name == "trap" && x.empty()) return [](Warp&) { throw Fault("device-side assertion"); };
    if (name == "trap")
      return [message = x[0][0]](Warp& w) {
        throw Fault("device-side assertion: " + std::string((char*)&w.memory->tables[w[message][0] - TABLES]));
      };
    if (name == "bra") instruction.flow = Flow::branch;
    else if (name == "ret" || name == "exit") instruction.flow = Flow::exit;
    else if (has("sync") && x.size() == 1) instruction.flow = has("warp") ? Flow::collective : Flow::barrier;
    else return {};
    return [](Warp&) {};
  }

  // ---- Memory

  Action load_or_store() {
    bool loads = name == "ld", is_shared = has("shared"), is_local = has("local");
    Operand values = x[!loads], address = x[loads];
    Type t = type;
    int bytes = t.bits * t.count / 8;
    if (loads && has("param"))
      return [=](Warp& w) {
        u64 value = 0;
        std::memcpy(&value, static_cast<char*>(w.parameters[w[address][0]]) + w[address[1]][0], bytes);
        EACH_LANE(w) w[values][lane] = t.extended(value);
      };
    ignore_cache_hints();
    ignore({"global", "const", "v2", "v4", "v8", "gpu", "sys", "cta", "weak"});
    std::string order = take({"volatile", "relaxed", "acquire", "release"});
    return [=](Warp& w) {
      w.memory->now.atomic = !order.empty();
      EACH_LANE(w) {
        u64 at = w.address(address, lane, is_shared);
        if (is_local) at = LOCAL + w[TID][lane] * w.local_bytes + uint32_t(at);
        w.memory->check_alignment(at, bytes * values.size());
        if (order == "acquire") w.memory->acquire(at);
        if (order == "release") w.memory->release(at);
        for (int value : values) {
          if (loads) w[value][lane] = t.extended(w.memory->load(is_shared, at, bytes));
          else w.memory->store(is_shared, at, bytes, w[value][lane]);
          at += bytes;
        }
      }
    };
  }

  // An asynchronous copy is done at once.
  Action copy() {
    ignore_cache_hints();
    if (!has("async")) return {};
    if (!take({"commit_group", "wait_group", "wait_all"}).empty()) return [](Warp&) {};
    if (!has("shared") || !has("global")) return {};
    return [x = x](Warp& w) {
      EACH_LANE(w) {
        u64 to = w.address(x[0], lane, true), from = w.address(x[1], lane, false);
        uint32_t bytes = w[x[2]][lane], read = x.size() > 3 ? w[x[3]][lane] : bytes;
        w.memory->check_alignment(read ? to | from : to, bytes);
        for (uint32_t i = 0; i < bytes; i += 4)
          w.memory->store(true, to + i, 4, i < read ? w.memory->load(false, from + i, 4) : 0);
      }
    };
  }

  using Combine = std::function<u64(u64, u64)>;

  Combine combination(std::string how) {
    Type t = type;
    if (how == "exch") return [](u64, u64 b) { return b; };
    if (t.is_float() && how != "add") return {};
    if (t.is_float())
      return [=](u64 a, u64 b) {
        u64 sums = 0;
        for (int at = 0; at < t.count * t.bits; at += t.bits)
          sums |= t.encoded(t.real(a >> at) + t.real(b >> at)) << at;
        return sums;
      };
    if (how == "add") return std::plus<u64>();
    if (how == "and") return std::bit_and<u64>();
    if (how == "or") return std::bit_or<u64>();
    if (how == "xor") return std::bit_xor<u64>();
    if (how == "min") return [=](u64 a, u64 b) { return t.integer(a) < t.integer(b) ? a : b; };
    if (how == "max") return [=](u64 a, u64 b) { return t.integer(a) > t.integer(b) ? a : b; };
    return {};
  }

  Action atomic() {
    ignore({"global", "gpu", "sys", "cta", "noftz", "v2", "v4", "v8"});
    std::string order = take({"relaxed", "acquire", "release", "acq_rel"});
    bool is_shared = has("shared"), swaps = has("cas"), returns = name == "atom";
    Combine combine = combination(take({"add", "and", "or", "xor", "min", "max", "exch"}));
    if (!combine && !swaps) return {};
    return [=, x = x, t = type, bytes = type.bits * type.count / 8](Warp& w) {
      const Operand& values = x[returns + 1];
      w.memory->now.atomic = true;
      EACH_LANE(w) {
        u64 at = w.address(x[returns], lane, is_shared);
        w.memory->check_alignment(at, bytes * values.size());
        if (order == "acquire" || order == "acq_rel") w.memory->acquire(at);
        if (order == "release" || order == "acq_rel") w.memory->release(at);
        for (size_t i = 0; i < values.size(); ++i, at += bytes) {
          u64 old = w.memory->load(is_shared, at, bytes), value = w[values[i]][lane];
          u64 next = !swaps ? combine(old, value) : old == t.truncated(value) ? w[x[3]][lane] : old;
          w.memory->store(is_shared, at, bytes, next);
          if (returns) w[x[0][i]][lane] = old;
        }
      }
    };
  }

  // ---- One thread

  // Also packs several registers into one, and unpacks them.
  Action move() {
    ignore({"to", "global"});
    Operand to = x[0], from = x[1];
    Type piece{type.bits * type.count / int(from.size())}, part{type.bits * type.count / int(to.size())};
    return [=](Warp& w) {
      EACH_LANE(w) {
        u64 whole = 0;
        for (size_t i = 0; i < from.size(); ++i) whole |= piece.truncated(w[from[i]][lane]) << i * piece.bits;
        for (size_t i = 0; i < to.size(); ++i) w[to[i]][lane] = part.truncated(whole >> i * part.bits);
      }
    };
  }

  Action convert() {
    if (has("rna") && has("tf32"))
      return lanewise([](u64 a, u64, u64, u64) { return (a + 0x1000) & ~0x1fffull; });
    if (types.size() != 2) return {};
    Type to = types[0], from = types[1];
    bool whole = take_rounding(), flushes = has("ftz"), saturates = to.is_float() && has("sat");
    auto one = [=](u64 raw) -> u64 {
      if (!from.is_float() && !to.is_float()) return to.extended(from.extended(raw));
      if (!from.is_float())
        return to.encoded(to.bits == 32 ? float(from.integer(raw)) : double(from.integer(raw)));
      double value = from.real(flushes ? from.flushed(raw) : raw);
      if (whole) value = std::nearbyint(value);
      if (to.is_float()) return to.encoded(saturates ? std::fmin(std::fmax(value, 0), 1) : value);
      if (std::isnan(value)) return to.bits == 64 || from.bits == 64 ? 1ull << (to.bits - 1) : 0;
      __int128 end = __int128(1) << (to.bits - to.is_signed);
      return std::clamp<__int128>(std::clamp(value, -0x1p65, 0x1p65), to.is_signed ? -end : 0, end - 1);
    };
    return lanewise([=](u64 a, u64 b, u64, u64) { return to.count == 2 ? one(a) << 16 | one(b) : one(a); });
  }

  Action compare() {
    enum { LESS = 1, EQUAL = 2, MORE = 4, UNORDERED = 8 };
    static const std::map<std::string, int> relations = {
        {"lt", LESS}, {"le", LESS | EQUAL}, {"eq", EQUAL}, {"ne", LESS | MORE},
        {"ge", MORE | EQUAL}, {"gt", MORE}, {"lo", LESS}, {"ls", LESS | EQUAL},
        {"hs", MORE | EQUAL}, {"hi", MORE}, {"na", 0}, {"nu", LESS | EQUAL | MORE},  // nan and num
    };
    std::string word = take({"lt", "le", "eq", "ne", "ge", "gt", "lo", "ls", "hs", "hi",
                             "ltu", "leu", "equ", "neu", "geu", "gtu", "nan", "num"});
    if (word.empty() || x.size() != 3 || int(x[0].size()) != type.count) return {};
    int holds = relations.at(word.substr(0, 2)) | (word.size() == 3 && word != "num" ? UNORDERED : 0);
    return [=, x = x, t = type, flushes = has("ftz")](Warp& w) {
      auto relation = [](auto a, auto b) { return a < b ? LESS : a > b ? MORE : a == b ? EQUAL : UNORDERED; };
      auto real = [&](u64 raw) { return t.real(flushes ? t.flushed(raw) : raw); };
      EACH_LANE(w) for (int i = 0; i < t.count; ++i) {
        u64 a = w[x[1]][lane] >> i * t.bits, b = w[x[2]][lane] >> i * t.bits;
        int found = t.is_float() ? relation(real(a), real(b)) : relation(t.integer(a), t.integer(b));
        w[x[0][i]][lane] = (found & holds) != 0;
      }
    };
  }

  Action real_arithmetic() {
#define REAL(value) [](double a, double b, double c) -> double { return value; }
    static const std::map<std::string, double (*)(double, double, double)> functions = {
        {"add", REAL(a + b)}, {"sub", REAL(a - b)}, {"mul", REAL(a * b)}, {"div", REAL(a / b)},
        {"fma", REAL(std::fma(a, b, c))}, {"neg", REAL(-a)}, {"abs", REAL(std::fabs(a))}, {"rcp", REAL(1 / a)},
        {"min", REAL(std::fmin(a, b))}, {"max", REAL(std::fmax(a, b))}, {"copysign", REAL(std::copysign(b, a))},
        {"sqrt", REAL(std::sqrt(a))}, {"rsqrt", REAL(1 / std::sqrt(a))}, {"tanh", REAL(std::tanh(a))},
        {"ex2", REAL(std::exp2(a))}, {"lg2", REAL(std::log2(a))},
        {"sin", REAL(std::sin(a))}, {"cos", REAL(std::cos(a))},
    };
    if (!functions.count(name) || take_rounding() || x.size() > (name == "fma" ? 4 : 3)) return {};
    ignore({"approx", "full"});
    auto function = functions.at(name);
    if (name == "fma" && type.bits == 32) function = REAL(std::fmaf(a, b, c));  // which rounds once
    return lanewise([=, t = type, flushes = has("ftz"), keeps_nan = has("NaN")](u64 a, u64 b, u64 c, u64) {
      auto flushed = [&](u64 raw) { return flushes ? t.flushed(raw) : raw; };
      u64 result = 0;
      for (int at = 0; at < t.count * t.bits; at += t.bits) {
        double p = t.real(flushed(a >> at)), q = t.real(flushed(b >> at)), r = t.real(flushed(c >> at));
        result |= flushed(t.encoded(keeps_nan && std::isunordered(p, q) ? NAN : function(p, q, r))) << at;
      }
      return result;
    });
  }

  static u64 permuted_bytes(u64 bytes, u64 choices) {
    u64 result = 0;
    for (int i = 0; i < 4; ++i, choices >>= 4) {
      uint8_t byte = bytes >> (choices & 7) * 8;
      result |= u64(choices & 8 ? (byte >> 7) * 255 : byte) << i * 8;
    }
    return result;
  }

  static u64 reversed_bits(u64 a, int bits) {
    return bits ? (a & 1) << (bits - 1) | reversed_bits(a >> 1, bits - 1) : 0;
  }

  static u64 bit_field(Type t, u64 a, uint8_t start, uint8_t length) {
    return length ? Type{std::min<int>(length, 64), t.is_signed}.extended(t.integer(a) >> start) : 0;
  }

  static u64 low_bits(u64 count) { return count > 63 ? ~0ull : (1ull << count) - 1; }

  Action add_with_carry(bool reads, bool writes) {
    bool multiplies = name[0] == 'm', is_high = take({"lo", "hi"}) == "hi";
    return [=, x = x, t = type](Warp& w) {
      EACH_LANE(w) {
        __int128 a = t.integer(w[x[1]][lane]);
        if (multiplies) a = a * t.integer(w[x[2]][lane]) >> is_high * t.bits;
        __int128 sum = __int128(t.truncated(a)) + t.truncated(w[x.back()][lane]) + (reads & w[CARRY][lane]);
        w[x[0]][lane] = t.truncated(sum);
        if (writes) w[CARRY][lane] = sum >> t.bits;
      }
    };
  }

  Action integer_arithmetic() {
    if (!type.bits) return {};
    if (name == "addc" || name == "madc") return add_with_carry(true, has("cc"));
    if ((name == "add" || name == "mad") && has("cc")) return add_with_carry(false, true);
    Type t = type, result{type.bits * type.count};
    if (name == "mul" || name == "mad") name += "." + take({"lo", "hi", "wide"});
    if (name == "shf" && has("wrap")) name += "." + take({"l", "r"});
    if (name == "mul.wide" || name == "mad.wide") result.bits *= 2;
#define INTEGER(opcode, value) \
  if (name == opcode) return lanewise([=](u64 a, u64 b, u64 c, u64 d) { return result.truncated(value); })
    INTEGER("add", a + b);
    INTEGER("sub", a - b);
    INTEGER("neg", -a);
    INTEGER("abs", t.integer(a) < 0 ? -a : a);
    INTEGER("min", std::min(t.integer(a), t.integer(b)));
    INTEGER("max", std::max(t.integer(a), t.integer(b)));
    INTEGER("mul.lo", a * b);
    INTEGER("mad.lo", a * b + c);
    INTEGER("mul.wide", t.extended(a) * t.extended(b));
    INTEGER("mad.wide", t.extended(a) * t.extended(b) + c);
    INTEGER("mul.hi", t.integer(a) * t.integer(b) >> t.bits);
    INTEGER("mad.hi", (t.integer(a) * t.integer(b) >> t.bits) + c);
    INTEGER("div", t.integer(b) ? t.integer(a) / t.integer(b) : -1);
    INTEGER("rem", t.integer(b) ? t.integer(a) % t.integer(b) : -1);
    INTEGER("and", a & b);
    INTEGER("or", a | b);
    INTEGER("xor", a ^ b);
    INTEGER("not", ~a);
    INTEGER("selp", c & 1 ? a : b);
    INTEGER("shl", uint32_t(b) < 64 ? a << uint32_t(b) : 0);
    INTEGER("shr", t.integer(a) >> std::min<uint32_t>(b, 64));
    INTEGER("shf.l", (b << 32 | uint32_t(a)) << (c & 31) >> 32);
    INTEGER("shf.r", (b << 32 | uint32_t(a)) >> (c & 31));
    INTEGER("popc", __builtin_popcountll(t.truncated(a)));
    INTEGER("clz", t.truncated(a) ? __builtin_clzll(a << (64 - t.bits)) : t.bits);
    INTEGER("brev", reversed_bits(a, t.bits));
    INTEGER("bfe", bit_field(t, a, b, c));
    INTEGER("bfi", (b & ~(low_bits(uint8_t(d)) << uint8_t(c))) | (a & low_bits(uint8_t(d))) << uint8_t(c));
    INTEGER("prmt", permuted_bytes(b << 32 | uint32_t(a), c));
    return {};
  }

  // ---- The whole warp

  Action shuffle() {
    wait_for_the_warp();
    std::string how = take({"bfly", "idx", "up", "down"});
    return [x = x, how = how[0]](Warp& w) {
      Lanes values = w[x[1]];
      EACH_LANE(w) {
        int step = w[x[2]][lane] & 31, segment = w[x[3]][lane] >> 8 & 31, first = lane & segment;
        int limit = first | (w[x[3]][lane] & 31 & ~segment);
        int source = how == 'b'   ? lane ^ step
                     : how == 'i' ? first | (step & ~segment)
                     : how == 'u' ? lane - step
                                  : lane + step;
        bool is_valid = how == 'u' ? source >= limit : source <= limit;
        w[x[0]][lane] = values[is_valid ? source : lane];
        if (x[0].size() > 1) w[x[0][1]][lane] = is_valid;
      }
    };
  }

  Action reduce() {
    wait_for_the_warp();
    Combine combine = combination(take({"add", "and", "or", "xor", "min", "max"}));
    if (!combine) return {};
    return [=, x = x](Warp& w) {
      Lanes values = w[x[1]];
      EACH_LANE(w) {
        u64 total = values[lane], others = w[x[2]][lane] & w.active & ~(1u << lane);
        for (; others; others &= others - 1) total = combine(total, values[__builtin_ctz(others)]);
        w[x[0]][lane] = uint32_t(total);
      }
    };
  }

  Action vote() {
    wait_for_the_warp();
    return [x = x, how = take({"ballot", "any", "all"})](Warp& w) {
      uint32_t ayes = 0;
      EACH_LANE(w) ayes |= (w[x[1]][lane] & 1) << lane;
      EACH_LANE(w) {
        uint32_t voters = w[x[2]][lane] & w.active, found = ayes & voters;
        w[x[0]][lane] = how == "ballot" ? found : how == "any" ? found != 0 : found == voters;
      }
    };
  }

  // Matrices of 8 x 8 halves. Each lane gives the address of one row, and holds two neighbouring elements.
  Action matrix_access() {
    wait_for_the_warp();
    ignore({"x1", "x2", "x4"});
    if (!has("m8n8") || !has("shared") || type.bits != 16) return {};
    bool loads = name == "ldmatrix";
    return [=, values = x[!loads], address = x[loads], transposed = has("trans")](Warp& w) {
      Lanes rows;
      for (int lane = 0; lane < 32; ++lane) rows[lane] = w.address(address, lane, true);
      for (size_t i = 0; i < values.size(); ++i) EACH_LANE(w) {
        u64 pair = loads ? 0 : w[values[i]][lane];
        for (int half : {0, 1}) {
          int row = lane / 4, column = lane % 4 * 2 + half;
          if (transposed) std::swap(row, column);
          u64 start = rows[i * 8 + row];
          w.memory->check_alignment(start, 16);
          if (loads) pair |= w.memory->load(true, start + column * 2, 2) << half * 16;
          else w.memory->store(true, start + column * 2, 2, pair >> half * 16);
        }
        w[values[i]][lane] = pair;
      }
    };
  }

  Action matrix_product() {
    wait_for_the_warp();
    bool is_tf32 = has("tf32") && has("tf32");
    std::string shape = take({"m16n8k8", "m16n8k16"});
    if (shape.empty() || !has("row") || !has("col") || !type.is_float() || type.bits != 32) return {};
    Type sum = type, factor = is_tf32 ? type : types[1];
    return [=, x = x, depth = std::stoi(shape.substr(6)), packed = 32 / factor.bits](Warp& w) {
      // Four neighbouring lanes hold a row of the left factor, or a column of the right one.
      auto element = [&](int number, int line, int k) {
        u64 raw = w[number][line % 8 * 4 + k / packed % 4] >> k % packed * 16;
        return factor.real(is_tf32 ? raw & ~0x1fffull : raw);
      };
      std::array<Lanes, 4> results;
      for (int i = 0; i < 4; ++i) EACH_LANE(w) {
        int row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
        double total = sum.real(w[x[3][i]][lane]);
        for (int k = 0; k < depth; ++k) {
          int part = k / packed / 4;
          total += element(x[1][part * 2 + row / 8], row, k) * element(x[2][part], column, k);
        }
        results[i][lane] = sum.encoded(total);
      }
      for (int i = 0; i < 4; ++i) EACH_LANE(w) w[x[0][i]][lane] = results[i][lane];
    };
  }
};
