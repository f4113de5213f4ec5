---@meta
-- What Redis gives a script, for the type checker.

---@type string[]
KEYS = {}
---@type string[]
ARGV = {}
---@type { call: (fun(...): any), pcall: (fun(...): any), error_reply: (fun(text: string): table), acl_check_cmd: (fun(...): boolean), sha1hex: (fun(text: string): string) }
redis = {}
---@type { pack: (fun(value: any): string), unpack: (fun(text: string): any, any) }
cmsgpack = {}
---@type { encode: fun(value: any): string }
cjson = {}
