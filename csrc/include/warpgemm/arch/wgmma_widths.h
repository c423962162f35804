// The widths of wgmma, as the macros that an asm statement needs: it cannot take a list of registers from a template.
#pragma once

// clang-format off
// The names in PTX of the accumulator registers of an instruction that is N columns wide.
#define WARPGEMM_NAMES_8 "%0,%1,%2,%3"
#define WARPGEMM_NAMES_16 WARPGEMM_NAMES_8 ",%4,%5,%6,%7"
#define WARPGEMM_NAMES_24 WARPGEMM_NAMES_16 ",%8,%9,%10,%11"
#define WARPGEMM_NAMES_32 WARPGEMM_NAMES_24 ",%12,%13,%14,%15"
#define WARPGEMM_NAMES_40 WARPGEMM_NAMES_32 ",%16,%17,%18,%19"
#define WARPGEMM_NAMES_48 WARPGEMM_NAMES_40 ",%20,%21,%22,%23"
#define WARPGEMM_NAMES_56 WARPGEMM_NAMES_48 ",%24,%25,%26,%27"
#define WARPGEMM_NAMES_64 WARPGEMM_NAMES_56 ",%28,%29,%30,%31"
#define WARPGEMM_NAMES_72 WARPGEMM_NAMES_64 ",%32,%33,%34,%35"
#define WARPGEMM_NAMES_80 WARPGEMM_NAMES_72 ",%36,%37,%38,%39"
#define WARPGEMM_NAMES_88 WARPGEMM_NAMES_80 ",%40,%41,%42,%43"
#define WARPGEMM_NAMES_96 WARPGEMM_NAMES_88 ",%44,%45,%46,%47"
#define WARPGEMM_NAMES_104 WARPGEMM_NAMES_96 ",%48,%49,%50,%51"
#define WARPGEMM_NAMES_112 WARPGEMM_NAMES_104 ",%52,%53,%54,%55"
#define WARPGEMM_NAMES_120 WARPGEMM_NAMES_112 ",%56,%57,%58,%59"
#define WARPGEMM_NAMES_128 WARPGEMM_NAMES_120 ",%60,%61,%62,%63"
#define WARPGEMM_NAMES_136 WARPGEMM_NAMES_128 ",%64,%65,%66,%67"
#define WARPGEMM_NAMES_144 WARPGEMM_NAMES_136 ",%68,%69,%70,%71"
#define WARPGEMM_NAMES_152 WARPGEMM_NAMES_144 ",%72,%73,%74,%75"
#define WARPGEMM_NAMES_160 WARPGEMM_NAMES_152 ",%76,%77,%78,%79"
#define WARPGEMM_NAMES_168 WARPGEMM_NAMES_160 ",%80,%81,%82,%83"
#define WARPGEMM_NAMES_176 WARPGEMM_NAMES_168 ",%84,%85,%86,%87"
#define WARPGEMM_NAMES_184 WARPGEMM_NAMES_176 ",%88,%89,%90,%91"
#define WARPGEMM_NAMES_192 WARPGEMM_NAMES_184 ",%92,%93,%94,%95"
#define WARPGEMM_NAMES_200 WARPGEMM_NAMES_192 ",%96,%97,%98,%99"
#define WARPGEMM_NAMES_208 WARPGEMM_NAMES_200 ",%100,%101,%102,%103"
#define WARPGEMM_NAMES_216 WARPGEMM_NAMES_208 ",%104,%105,%106,%107"
#define WARPGEMM_NAMES_224 WARPGEMM_NAMES_216 ",%108,%109,%110,%111"
#define WARPGEMM_NAMES_232 WARPGEMM_NAMES_224 ",%112,%113,%114,%115"
#define WARPGEMM_NAMES_240 WARPGEMM_NAMES_232 ",%116,%117,%118,%119"
#define WARPGEMM_NAMES_248 WARPGEMM_NAMES_240 ",%120,%121,%122,%123"
#define WARPGEMM_NAMES_256 WARPGEMM_NAMES_248 ",%124,%125,%126,%127"

// The elements of `acc` that are bound to them, with the constraint `s`.
#define WARPGEMM_BIND_4(s, i) s(acc[i]), s(acc[(i) + 1]), s(acc[(i) + 2]), s(acc[(i) + 3])
#define WARPGEMM_ACC_8(s) WARPGEMM_BIND_4(s, 0)
#define WARPGEMM_ACC_16(s) WARPGEMM_ACC_8(s), WARPGEMM_BIND_4(s, 4)
#define WARPGEMM_ACC_24(s) WARPGEMM_ACC_16(s), WARPGEMM_BIND_4(s, 8)
#define WARPGEMM_ACC_32(s) WARPGEMM_ACC_24(s), WARPGEMM_BIND_4(s, 12)
#define WARPGEMM_ACC_40(s) WARPGEMM_ACC_32(s), WARPGEMM_BIND_4(s, 16)
#define WARPGEMM_ACC_48(s) WARPGEMM_ACC_40(s), WARPGEMM_BIND_4(s, 20)
#define WARPGEMM_ACC_56(s) WARPGEMM_ACC_48(s), WARPGEMM_BIND_4(s, 24)
#define WARPGEMM_ACC_64(s) WARPGEMM_ACC_56(s), WARPGEMM_BIND_4(s, 28)
#define WARPGEMM_ACC_72(s) WARPGEMM_ACC_64(s), WARPGEMM_BIND_4(s, 32)
#define WARPGEMM_ACC_80(s) WARPGEMM_ACC_72(s), WARPGEMM_BIND_4(s, 36)
#define WARPGEMM_ACC_88(s) WARPGEMM_ACC_80(s), WARPGEMM_BIND_4(s, 40)
#define WARPGEMM_ACC_96(s) WARPGEMM_ACC_88(s), WARPGEMM_BIND_4(s, 44)
#define WARPGEMM_ACC_104(s) WARPGEMM_ACC_96(s), WARPGEMM_BIND_4(s, 48)
#define WARPGEMM_ACC_112(s) WARPGEMM_ACC_104(s), WARPGEMM_BIND_4(s, 52)
#define WARPGEMM_ACC_120(s) WARPGEMM_ACC_112(s), WARPGEMM_BIND_4(s, 56)
#define WARPGEMM_ACC_128(s) WARPGEMM_ACC_120(s), WARPGEMM_BIND_4(s, 60)
#define WARPGEMM_ACC_136(s) WARPGEMM_ACC_128(s), WARPGEMM_BIND_4(s, 64)
#define WARPGEMM_ACC_144(s) WARPGEMM_ACC_136(s), WARPGEMM_BIND_4(s, 68)
#define WARPGEMM_ACC_152(s) WARPGEMM_ACC_144(s), WARPGEMM_BIND_4(s, 72)
#define WARPGEMM_ACC_160(s) WARPGEMM_ACC_152(s), WARPGEMM_BIND_4(s, 76)
#define WARPGEMM_ACC_168(s) WARPGEMM_ACC_160(s), WARPGEMM_BIND_4(s, 80)
#define WARPGEMM_ACC_176(s) WARPGEMM_ACC_168(s), WARPGEMM_BIND_4(s, 84)
#define WARPGEMM_ACC_184(s) WARPGEMM_ACC_176(s), WARPGEMM_BIND_4(s, 88)
#define WARPGEMM_ACC_192(s) WARPGEMM_ACC_184(s), WARPGEMM_BIND_4(s, 92)
#define WARPGEMM_ACC_200(s) WARPGEMM_ACC_192(s), WARPGEMM_BIND_4(s, 96)
#define WARPGEMM_ACC_208(s) WARPGEMM_ACC_200(s), WARPGEMM_BIND_4(s, 100)
#define WARPGEMM_ACC_216(s) WARPGEMM_ACC_208(s), WARPGEMM_BIND_4(s, 104)
#define WARPGEMM_ACC_224(s) WARPGEMM_ACC_216(s), WARPGEMM_BIND_4(s, 108)
#define WARPGEMM_ACC_232(s) WARPGEMM_ACC_224(s), WARPGEMM_BIND_4(s, 112)
#define WARPGEMM_ACC_240(s) WARPGEMM_ACC_232(s), WARPGEMM_BIND_4(s, 116)
#define WARPGEMM_ACC_248(s) WARPGEMM_ACC_240(s), WARPGEMM_BIND_4(s, 120)
#define WARPGEMM_ACC_256(s) WARPGEMM_ACC_248(s), WARPGEMM_BIND_4(s, 124)

// These two call `Form` with each width, and the names of the five operands that follow its accumulator.
#define WARPGEMM_COMMON_WIDTHS(Form, ...) \
  Form(__VA_ARGS__,  16, "%8, %9", "%10", "%11, %12") \
  Form(__VA_ARGS__,  32, "%16, %17", "%18", "%19, %20") \
  Form(__VA_ARGS__,  64, "%32, %33", "%34", "%35, %36") \
  Form(__VA_ARGS__,  96, "%48, %49", "%50", "%51, %52") \
  Form(__VA_ARGS__, 128, "%64, %65", "%66", "%67, %68") \
  Form(__VA_ARGS__, 160, "%80, %81", "%82", "%83, %84") \
  Form(__VA_ARGS__, 192, "%96, %97", "%98", "%99, %100") \
  Form(__VA_ARGS__, 224, "%112, %113", "%114", "%115, %116") \
  Form(__VA_ARGS__, 256, "%128, %129", "%130", "%131, %132")

#define WARPGEMM_ALL_WIDTHS(Form, ...) \
  WARPGEMM_COMMON_WIDTHS(Form, __VA_ARGS__) \
  Form(__VA_ARGS__,  24, "%12, %13", "%14", "%15, %16") \
  Form(__VA_ARGS__,  40, "%20, %21", "%22", "%23, %24") \
  Form(__VA_ARGS__,  48, "%24, %25", "%26", "%27, %28") \
  Form(__VA_ARGS__,  56, "%28, %29", "%30", "%31, %32") \
  Form(__VA_ARGS__,  72, "%36, %37", "%38", "%39, %40") \
  Form(__VA_ARGS__,  80, "%40, %41", "%42", "%43, %44") \
  Form(__VA_ARGS__,  88, "%44, %45", "%46", "%47, %48") \
  Form(__VA_ARGS__, 104, "%52, %53", "%54", "%55, %56") \
  Form(__VA_ARGS__, 112, "%56, %57", "%58", "%59, %60") \
  Form(__VA_ARGS__, 120, "%60, %61", "%62", "%63, %64") \
  Form(__VA_ARGS__, 136, "%68, %69", "%70", "%71, %72") \
  Form(__VA_ARGS__, 144, "%72, %73", "%74", "%75, %76") \
  Form(__VA_ARGS__, 152, "%76, %77", "%78", "%79, %80") \
  Form(__VA_ARGS__, 168, "%84, %85", "%86", "%87, %88") \
  Form(__VA_ARGS__, 176, "%88, %89", "%90", "%91, %92") \
  Form(__VA_ARGS__, 184, "%92, %93", "%94", "%95, %96") \
  Form(__VA_ARGS__, 200, "%100, %101", "%102", "%103, %104") \
  Form(__VA_ARGS__, 208, "%104, %105", "%106", "%107, %108") \
  Form(__VA_ARGS__, 216, "%108, %109", "%110", "%111, %112") \
  Form(__VA_ARGS__, 232, "%116, %117", "%118", "%119, %120") \
  Form(__VA_ARGS__, 240, "%120, %121", "%122", "%123, %124") \
  Form(__VA_ARGS__, 248, "%124, %125", "%126", "%127, %128")
// clang-format on
