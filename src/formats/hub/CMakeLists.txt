find_package(CURL 7.85 REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)

outrider_room(hub
  SOURCES
    cache.cpp client.cpp digest.cpp download.cpp file_choice.cpp hub_model.cpp hub_name.cpp remove.cpp resolve.cpp
    retries.cpp settings.cpp stand_ins.cpp transfer.cpp update.cpp verifier.cpp
  LINKS outrider_formats CURL::libcurl OpenSSL::Crypto nlohmann_json::nlohmann_json)
